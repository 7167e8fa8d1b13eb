#include "noria/router/router.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>

#include "noria/base/error.h"
#include "noria/net/api.h"
#include "noria/router/access.h"
#include "noria/router/adapters.h"
#include "noria/router/fields.h"
#include "noria/router/reports.h"
#include "noria/router/socket_shares.h"

namespace noria::router {
namespace {

// The router keeps such bodies, to repeat them to a replica that returns.
constexpr std::size_t kMaxControlBytes = 64 << 10;

Options validated(Options options) {
  if (options.upstreams.empty()) throw BadInput("the router needs at least one upstream");
  const auto require_positive = [](std::string_view name, double value) {
    if (!(value > 0)) throw BadInput("{} must be above 0, not {}", name, value);
  };
  require_positive("imbalance", options.imbalance);
  require_positive("max_tracked_prompts", options.max_tracked_prompts);
  require_positive("max_upstream_requests", options.max_upstream_requests);
  require_positive("poll_interval", options.poll_interval.count());
  require_positive("probe_timeout", options.probe_timeout.count());
  require_positive("silence_timeout", options.silence_timeout.count());
  require_positive("ejection_time", options.ejection_time.count());
  require_positive("control_timeout", options.control_timeout.count());
  require_positive("load_timeout", options.load_timeout.count());
  require_positive("load_retry", options.load_retry.count());
  require_positive("unload_wait", options.unload_wait.count());
  require_positive("request_timeout", options.request_timeout.count());
  net::check_token("the upstream token", options.upstream_token);
  net::check_token("the upstream key", options.upstream_key);
  net::check_token("the Hugging Face token", options.hf_token);
  for (const std::string& pattern : options.allowed_upstreams) {
    if (!pattern.starts_with("http://") && !pattern.starts_with("https://"))
      throw BadInput("a pattern for upstreams must start with http:// or https://");
  }
  options.max_upstream_requests =
      static_cast<int>(std::min<std::size_t>(options.max_upstream_requests, SocketShares().requests));
  return options;
}

net::ServerOptions server_options(const Options& options) {
  net::ServerOptions server{.host = options.host, .port = options.port, .api_key = options.api_key};
  server.max_connections = std::min(server.max_connections, SocketShares().clients);
  return server;
}

// A replica or its gateway would read these as another route than the router does.
void check_path(const net::Request& request) {
  const auto holds = [&](std::string_view part) { return request.path.find(part) != std::string::npos; };
  if (!request.path.starts_with('/') || holds("/.") || holds("%2e") || holds("%2E") ||
      (request.method == "POST" && (holds("%") || holds("//")))) {
    throw BadInput("the router passes on plain paths only");
  }
}

}  // namespace

class Router::Impl {
 public:
  explicit Impl(Options options) : options_(validated(std::move(options))) {
    loop_.post([this] { fleet_.poll(); });
    if (options_.stats_interval > Seconds(0)) log_stats_later();
  }
  ~Impl() { loop_.stop(); }

  std::string url() const { return server_.url(); }

 private:
  using Control = void (Impl::*)(net::Request&, const net::Responder&);

  void handle(net::Request request, const net::Responder& responder) {
    static const std::map<std::pair<std::string_view, std::string_view>, Control> kControls{
        {{"POST", "/pause"}, &Impl::to_all<Change::Kind::kPause>},
        {{"POST", "/resume"}, &Impl::to_all<Change::Kind::kResume>},
        {{"POST", "/reset_prefix_cache"}, &Impl::to_all<Change::Kind::kResetCache>},
        {{"POST", "/v1/load_lora_adapter"}, &Impl::load},
        {{"POST", "/v1/unload_lora_adapter"}, &Impl::unload},
        {{"POST", "/noria/nudge"}, &Impl::nudge},
        {{"POST", "/proxy/upstreams"}, &Impl::edit_fleet},
        {{"DELETE", "/proxy/upstreams"}, &Impl::edit_fleet},
    };
    check_path(request);
    const std::string& path = request.path;
    if (request.method == "GET" || request.method == "HEAD") return read(std::move(request), responder);
    if (const auto control = kControls.find({request.method, path}); control != kControls.end()) {
      if (refused(net::check_not_from_browser(request), responder)) return;
      if (request.body.size() > kMaxControlBytes)
        return responder.send(
            net::error_response(413, fmt::format("the body is larger than {} bytes", kMaxControlBytes)));
      request.headers.erase("accept-encoding");  // The router reads these answers.
      return (this->*control->second)(request, responder);
    }
    if (request.method == "POST" && (path.starts_with("/v1/") || path == "/inference/v1/generate"))
      return forwarder_.generate(std::move(request), responder);
    // A call that changes one replica alone, such as a weight update, would split the fleet.
    throw NotFound("the router does not pass on {} {}", request.method, path);
  }

  void read(net::Request request, const net::Responder& responder) {
    const std::string& path = request.path;
    if (path == "/health" || path == "/ping") return fleet_.check_health([this, responder] { health(responder); });
    if (path == "/proxy/stats") return responder.send(reports_.stats());
    if (path == "/proxy/upstreams") return reports_.upstreams(responder);
    if (path == "/metrics") return reports_.metrics(responder);
    if (path == "/v1/models")
      return fleet_.refresh(Fleet::Wait::kForProbes, [this, responder] { responder.send(reports_.model_list()); });
    forwarder_.read(std::move(request), responder);
  }

  void health(const net::Responder& responder) const {
    if (!fleet_.up().empty()) return responder.send({});
    // This route needs no key, so it must not tell strangers where the replicas are.
    responder.send(options_.api_key.empty() ? fleet_.unavailable() : net::error_response(503, "no replica is up"));
  }

  template <Change::Kind kKind>
  void to_all(net::Request& request, const net::Responder& responder) {
    broadcast(fleet_, {.kind = kKind, .request = std::move(request)}, options_.control_timeout, responder);
  }
  void load(net::Request& request, const net::Responder& responder) { adapters_.load(std::move(request), responder); }
  void unload(net::Request& request, const net::Responder& responder) { adapters_.unload(request, responder); }

  // A replica that misses it finds the version at its next look at the bucket.
  void nudge(net::Request& request, const net::Responder& responder) {
    if (const std::optional<Version> least = read_nudge(request)) fleet_.intent().set_least_version(*least);
    for (const Fleet::Member& replica : fleet_.members())
      fleet_.send(*replica, request, options_.probe_timeout, [](const net::Reply&) {});
    responder.send(net::json_response("{}"));
  }

  void edit_fleet(net::Request& request, const net::Responder& responder) {
    if (refused(check_may_edit_fleet(options_, request), responder)) return;
    const net::Url url = net::Url::parse(required_text(request, "url"));
    if (request.method == "DELETE") {
      fleet_.drain(url);
      spdlog::info("draining the replica {}", url.str());
      return reports_.upstreams(responder);
    }
    if (refused(check_may_add(options_, url), responder)) return;
    // It would ask itself for its models, and wait for its own answer.
    if (url.origin() == server_.url()) throw BadInput("the router cannot be its own replica");
    fleet_.add(url);
    spdlog::info("adding the replica {}", url.str());
    fleet_.refresh(Fleet::Wait::kForCatchUp, [this, responder] { reports_.upstreams(responder); });
  }

  static bool refused(const std::string& reason, const net::Responder& responder) {
    if (!reason.empty()) responder.send(net::error_response(403, reason, "PermissionDeniedError"));
    return !reason.empty();
  }

  void log_stats_later() {
    loop_.after(options_.stats_interval, [this] {
      spdlog::info("{}", reports_.stats().body);
      log_stats_later();
    });
  }

  const Options options_;
  net::EventLoop loop_;
  Fleet fleet_{loop_, options_};
  Forwarder forwarder_{fleet_, options_};
  Adapters adapters_{loop_, fleet_, forwarder_, options_};
  Reports reports_{fleet_, forwarder_, options_};
  net::Server server_{loop_, server_options(options_), [this](net::Request request, const net::Responder& responder) {
                        handle(std::move(request), responder);
                      }};
};

Router::Router(Options options) : impl_(std::make_unique<Impl>(std::move(options))), url_(impl_->url()) {}

Router::~Router() = default;

void Router::stop() { impl_.reset(); }

}  // namespace noria::router
