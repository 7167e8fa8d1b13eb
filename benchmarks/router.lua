-- For wrk: groups of 8 requests, each group with a new prompt of about 1,000 token ids, 200 of them a shared template.
local function ids(count)
  local list = {}
  for i = 1, count do list[i] = math.random(0, 150000) end
  return table.concat(list, ", ")
end

local template, questions, group, sent = nil, {}, nil, 0

function init(args)
  math.randomseed(1)
  template = ids(200)
  math.randomseed(tonumber(args[1]))
  for i = 1, 101 do questions[i] = ids(747 + i) end
end

function request()
  if sent % 8 == 0 then
    local body = '{"model": "base", "prompt": [' .. template .. ", " .. ids(2) .. ", " .. questions[sent % 101 + 1]
      .. '], "max_tokens": 128, "temperature": 1.0, "n": 1, "return_token_ids": true, "logprobs": 0}'
    group = wrk.format("POST", "/v1/completions", {["Content-Type"] = "application/json"}, body)
  end
  sent = sent + 1
  return group
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format('{"requests": %d, "errors": %d, "p50_us": %d, "p99_us": %d}', summary.requests,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout,
    latency:percentile(50), latency:percentile(99)))
end
