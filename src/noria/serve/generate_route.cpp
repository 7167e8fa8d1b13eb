#include "noria/base/error.h"
#include "noria/net/api.h"
#include "noria/serve/completion.h"
#include "noria/serve/routes.h"

namespace noria::serve {
namespace {

void start(const Parts& parts, const std::shared_ptr<Completion>& completion,
           const std::optional<ServedAdapter>& adapter, const net::Responder& responder) {
  std::vector<Job> jobs = completion->jobs();
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    jobs[i].adapter = adapter;
    // Text and JSON are made on the server's thread, which leaves the engine's to the model.
    jobs[i].on_progress = [&loop = parts.loop, completion, i](Progress progress) {
      loop.post([completion, i, progress = std::move(progress)]() mutable { completion->add(i, std::move(progress)); });
    };
  }
  const Engine::Ticket ticket = parts.engine.submit(std::move(jobs));
  responder.on_disconnect([&engine = parts.engine, ticket] { engine.abort(ticket); });
}

}  // namespace

void completions(const Parts& parts, const net::Request& http, const net::Responder& responder) {
  CompletionRequest request = parse_completion_request(http.body, parts.limits, parts.text);
  const std::string model = request.model.value_or(parts.options.served_model_name);
  const bool is_base = model == parts.options.served_model_name;
  const std::optional<AdapterTable::Entry> entry = is_base ? std::nullopt : parts.adapters.find(model);
  if (!is_base && !entry) return responder.send(net::unknown_model_response(model));
  const Version version = entry ? entry->adapter.version.value_or(0) : parts.engine.base_version();
  if (version < request.min_version.value_or(0)) {
    throw NotFound("The model `{}` is at version {}, below min_version {}.", model, version, *request.min_version);
  }

  const auto completion = std::make_shared<Completion>(std::move(request), model, responder, parts.limits, parts.text);
  if (!entry) return start(parts, completion, std::nullopt, responder);
  if (entry->adapter.weights) return start(parts, completion, entry->adapter, responder);
  parts.loader.post([&parts, completion, entry = *entry, responder] {
    try {
      start(parts, completion, parts.adapters.reload(entry), responder);
    } catch (const std::exception& error) {
      responder.send(net::error_response(500, error.what()));
    }
  });
}

}  // namespace noria::serve
