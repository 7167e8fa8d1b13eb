#include "noria/serve/replica.h"

#include <algorithm>
#include <array>

#include "noria/net/api.h"
#include "noria/serve/native_runner.h"
#include "noria/serve/routes.h"

namespace noria::serve {
namespace {

struct Endpoint {
  std::string_view method;
  std::string_view path;
  Route* route;
};

constexpr auto kEndpoints = std::to_array<Endpoint>({
    {"POST", "/v1/completions", completions},
    {"POST", "/v1/chat/completions", chat_completions},
    {"POST", "/inference/v1/generate", generate_tokens},
    {"POST", "/v1/load_lora_adapter", load_lora_adapter},
    {"POST", "/v1/unload_lora_adapter", unload_lora_adapter},
    {"POST", "/pause", pause},
    {"POST", "/resume", resume},
    {"POST", "/reset_prefix_cache", reset_prefix_cache},
    {"POST", "/noria/nudge", nudge},
    {"GET", "/health", health},
    {"GET", "/ping", health},
    {"GET", "/is_paused", is_paused},
    {"GET", "/v1/models", models},
    {"GET", "/server_info", server_info},
    {"GET", "/metrics", metrics},
});

void dispatch(const Parts& parts, const net::Request& request, const net::Responder& responder) {
  const auto* endpoint = std::ranges::find(kEndpoints, request.path, &Endpoint::path);
  if (endpoint == kEndpoints.end()) return responder.send(net::error_response(404, "Not Found"));
  if (endpoint->method != request.method) return responder.send(net::error_response(405, "Method Not Allowed"));
  if (request.method == "POST" && !net::is_generation(request.path)) {
    const std::string refusal = net::check_not_from_browser(request);
    if (!refusal.empty()) return responder.send(net::error_response(403, refusal));
  }
  // Also what keeps a web page from asking a server on the same machine for completions.
  if (request.path.find("/v1/") != std::string::npos && request.method == "POST" &&
      !net::header(request.headers, "content-type").starts_with("application/json")) {
    return responder.send(net::error_response(400, "Unsupported Media Type: only application/json is allowed"));
  }
  endpoint->route(parts, request, responder);
}

ModelLimits limits_of(const ModelCard& card, const Engine& engine, const TextCodec& text) {
  ModelLimits limits{card.vocab_size, engine.max_model_len(), card.eos_tokens, card.route_width};
  limits.eos_tokens.insert(limits.eos_tokens.end(), text.eos_tokens.begin(), text.eos_tokens.end());
  std::erase_if(limits.eos_tokens, [&](Token token) { return token < 0 || token >= card.vocab_size; });
  return limits;
}

}  // namespace

class Replica::Impl {
 public:
  Impl(std::unique_ptr<ModelRunner> runner, const std::filesystem::path& folder, Options options, TextCodec text,
       std::shared_ptr<Bucket> bucket)
      : options_(std::move(options)),
        text_(std::move(text)),
        runner_(std::move(runner)),
        engine_(*runner_, options_),
        adapters_(*runner_, options_, [this](std::uint64_t serial) { engine_.forget(serial); }),
        follower_(follow(folder, std::move(bucket))),
        parts_{options_,        text_,   limits_of(runner_->card(), engine_, text_),
               runner_->card(), engine_, adapters_,
               follower_.get(), loop_,   loader_},
        server_(loop_, {.host = options_.host, .port = options_.port, .api_key = options_.api_key},
                [this](const net::Request& request, const net::Responder& responder) {
                  dispatch(parts_, request, responder);
                }) {}

  ~Impl() {
    loop_.stop();
    loader_.stop();
  }

  std::string url() const { return server_.url(); }

 private:
  std::unique_ptr<Follower> follow(const std::filesystem::path& folder, std::shared_ptr<Bucket> bucket) {
    if (!bucket && options_.bucket.empty()) return nullptr;
    FollowerTarget target;
    target.on_adapter = [this](const AdapterUpdate& update) {
      adapters_.add_version(update.name, update.version, update.files);
    };
    // The model's own adapter was trained for the weights as they are.
    if (!adapters_.own()) target.weights = runner_->stored_weights();
    target.base_folder = folder;
    if (!target.weights.empty()) {
      target.on_weights = [this](WeightUpdate& update) {
        engine_.change_weights(update.version, [&] {
          update.patch.commit();
          runner_->take_changes(update.patch);
        });
      };
    }
    return std::make_unique<Follower>(bucket ? std::move(bucket) : open_bucket(options_.bucket), std::move(target));
  }

  Options options_;
  TextCodec text_;
  std::unique_ptr<ModelRunner> runner_;
  net::EventLoop loop_;
  net::EventLoop loader_;
  Engine engine_;
  AdapterTable adapters_;
  std::unique_ptr<Follower> follower_;
  Parts parts_;
  net::Server server_;
};

Replica::Replica(const std::filesystem::path& folder, const Options& options, TextCodec text,
                 std::shared_ptr<Bucket> bucket)
    : Replica(make_native_runner(folder, options), folder, options, std::move(text), std::move(bucket)) {}

Replica::Replica(std::unique_ptr<ModelRunner> runner, const std::filesystem::path& folder, Options options,
                 TextCodec text, std::shared_ptr<Bucket> bucket)
    : impl_(std::make_unique<Impl>(std::move(runner), folder, std::move(options), std::move(text), std::move(bucket))) {
}

Replica::~Replica() = default;

std::string Replica::url() const { return impl_->url(); }

}  // namespace noria::serve
