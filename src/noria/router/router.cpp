#include "noria/router/router.h"

#include "noria/base/error.h"
#include "noria/net/api.h"
#include "noria/router/broadcast.h"
#include "noria/router/forwarder.h"

namespace noria::router {
namespace {

Options validated(Options options) {
  if (options.upstreams.empty()) throw BadInput("the router needs at least one upstream");
  const auto require_positive = [](std::string_view name, double value) {
    if (!(value > 0)) throw BadInput("{} must be above 0, not {}", name, value);
  };
  require_positive("imbalance", options.imbalance);
  require_positive("max_tracked_prompts", options.max_tracked_prompts);
  require_positive("poll_interval", options.poll_interval.count());
  require_positive("probe_timeout", options.probe_timeout.count());
  require_positive("control_timeout", options.control_timeout.count());
  require_positive("request_timeout", options.request_timeout.count());
  return options;
}

}  // namespace

class Router::Impl {
 public:
  explicit Impl(Options options) : options_(validated(std::move(options))) {
    loop_.post([this] { fleet_.poll(); });
  }
  ~Impl() { loop_.stop(); }

  std::string url() const { return server_.url(); }

 private:
  void handle(net::Request request, const net::Responder& responder) {
    const std::string& path = request.path;
    if (request.method == "GET" || request.method == "HEAD") {
      if (path == "/health" || path == "/ping") return broadcast_.health(responder);
      if (path == "/proxy/stats") return responder.send(forwarder_.stats());
      if (path == "/v1/models") return fleet_.refresh([this, responder] { responder.send(fleet_.model_list()); });
      return forwarder_.forward(std::move(request), std::nullopt, responder);
    }
    if (request.method == "POST") {
      if (path == "/pause" || path == "/resume" || path == "/reset_prefix_cache")
        return broadcast_.to_all(request, responder);
      if (path == "/v1/load_lora_adapter") return broadcast_.load_adapter(request, responder);
      if (path == "/v1/unload_lora_adapter") return broadcast_.unload_adapter(request, responder);
      if (path.starts_with("/v1/")) {
        RoutingKey key = parse_routing_key(request.body);
        return forwarder_.forward(std::move(request), std::move(key), responder);
      }
    }
    // A call that changes one replica alone, such as a weight update, would split the fleet.
    throw NotFound("the router does not pass on {} {}", request.method, path);
  }

  const Options options_;
  net::EventLoop loop_;
  net::Client client_{loop_};
  Fleet fleet_{loop_, client_, options_};
  Forwarder forwarder_{client_, fleet_, options_};
  Broadcast broadcast_{client_, fleet_, options_};
  net::Server server_{
      loop_,
      {.host = options_.host, .port = options_.port},
      [this](net::Request request, const net::Responder& responder) { handle(std::move(request), responder); }};
};

Router::Router(Options options) : impl_(std::make_unique<Impl>(std::move(options))), url_(impl_->url()) {}

Router::~Router() = default;

void Router::stop() { impl_.reset(); }

}  // namespace noria::router
