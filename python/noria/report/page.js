const REFRESH_MS = 3000;
const COLORS = ["#2f6fde", "#e8801a", "#1a9e77", "#9557d4", "#d6454f", "#7b8794", "#b8a200", "#17a5c4"];
const main = document.querySelector("main");

function draw() {
  const style = getComputedStyle(document.body);
  const grid = style.getPropertyValue("--line");
  const axis = { gridcolor: grid, zeroline: false, automargin: true };
  for (const chart of main.querySelectorAll(".chart")) {
    const { data, layout } = JSON.parse(chart.dataset.figure);
    const themed = {
      ...layout,
      xaxis: { ...axis, ...layout.xaxis, showgrid: false },
      yaxis: { ...axis, ...layout.yaxis },
      colorway: COLORS,
      font: { family: style.fontFamily, size: 11, color: style.getPropertyValue("--soft") },
      paper_bgcolor: style.getPropertyValue("--card"),
      plot_bgcolor: style.getPropertyValue("--card"),
      margin: { l: 44, r: 8, t: 24, b: 34 },
      legend: { orientation: "h", traceorder: "normal", x: 0, y: 1, yanchor: "bottom" },
      hovermode: "x unified",
      uirevision: "kept",
    };
    Plotly.react(chart, data, themed, { responsive: true, displayModeBar: false });
  }
}

// The charts and the open samples carry over, so that a reader's zoom and place survive.
function replace(html) {
  const fresh = new DOMParser().parseFromString(html, "text/html").body;
  for (const chart of main.querySelectorAll(".chart")) {
    const successor = fresh.querySelector(`[data-title="${chart.dataset.title}"]`);
    if (!successor) continue;
    chart.dataset.figure = successor.dataset.figure;
    successor.replaceWith(chart);
  }
  for (const sample of fresh.querySelectorAll("details")) {
    sample.open = document.getElementById(sample.id)?.open ?? sample.open;
  }
  main.replaceChildren(...fresh.childNodes);
  draw();
}

async function keepUpToDate() {
  for (let shown = null; ; ) {
    await new Promise((resume) => setTimeout(resume, REFRESH_MS));
    const html = await fetch("/content").then((reply) => (reply.ok ? reply.text() : shown)).catch(() => shown);
    const position = scrollY;
    if (html !== shown) replace((shown = html));
    scrollTo(scrollX, position);
  }
}

draw();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
