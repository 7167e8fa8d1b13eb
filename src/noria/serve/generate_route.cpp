#include "noria/base/error.h"
#include "noria/net/api.h"
#include "noria/net/model_list.h"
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
    jobs[i].on_progress = [&loop = parts.loop, &engine = parts.engine, completion, i](SequenceId id,
                                                                                      Progress progress) {
      loop.post([&engine, completion, i, id, progress = std::move(progress)]() mutable {
        if (completion->add(i, std::move(progress))) engine.abort({id, id + 1});
      });
    };
  }
  const Engine::Ticket ticket = parts.engine.submit(std::move(jobs));
  responder.on_disconnect([&engine = parts.engine, ticket] { engine.abort(ticket); });
}

void generate(const Parts& parts, CompletionRequest request, const net::Responder& responder) {
  const std::string& base = parts.options.served_model_name;
  std::string model = request.model.value_or(base);
  std::optional<AdapterTable::Entry> entry = model == base ? std::nullopt : parts.adapters.find(model);
  if (model != base && !entry) {
    if (model != net::kLatestModel) return responder.send(net::unknown_model_response(model));
    // Read first, since the follower names a version only after its adapter is in the table.
    const bool awaits_run = parts.follower != nullptr && parts.follower->status().name.empty();
    entry = parts.adapters.newest();
    if (!entry && awaits_run) return responder.send(net::busy_response("this replica has no version of its run yet"));
    model = entry ? entry->name : base;
  }
  // The name of an adapter that was loaded by path already says which weights it is.
  const std::optional<Version> version = entry ? entry->adapter.version : parts.engine.base_version();
  if (version && *version < request.min_version.value_or(0)) {
    throw NotFound("The model `{}` is at version {}, below min_version {}.", model, *version, *request.min_version);
  }

  const auto completion = std::make_shared<Completion>(std::move(request), model, responder, parts.limits, parts.text);
  if (!entry) return start(parts, completion, parts.adapters.own(), responder);
  if (entry->adapter.weights) return start(parts, completion, entry->adapter, responder);
  parts.loader.post([&parts, completion, entry = *entry, responder] {
    try {
      start(parts, completion, parts.adapters.reload(entry), responder);
    } catch (const Retryable& error) {
      responder.send(net::error_response(error));
    } catch (const std::exception& error) {
      responder.send(net::error_response(500, error.what()));
    }
  });
}

// Off the server's thread, where every stream and health check would wait for it.
template <class Parse>
void generate_aside(const Parts& parts, std::string body, const Parse& parse, const net::Responder& responder) {
  parts.loader.post([&parts, body = std::move(body), parse, responder] {
    try {
      generate(parts, parse(body, parts.limits, parts.text), responder);
    } catch (const std::exception& error) {
      responder.send(net::error_response(error));
    }
  });
}

}  // namespace

void generate_tokens(const Parts& parts, const net::Request& request, const net::Responder& responder) {
  generate(parts, parse_tokens_request(request.body, parts.limits, parts.text), responder);
}

void completions(const Parts& parts, const net::Request& request, const net::Responder& responder) {
  // This much text takes about a tenth of a second to tokenize.
  constexpr std::size_t kQuickBytes = 256 << 10;
  if (request.body.size() > kQuickBytes)
    return generate_aside(parts, request.body, &parse_completion_request, responder);
  generate(parts, parse_completion_request(request.body, parts.limits, parts.text), responder);
}

void chat_completions(const Parts& parts, const net::Request& request, const net::Responder& responder) {
  // The first use of the chat template loads transformers, which takes seconds.
  generate_aside(parts, request.body, &parse_chat_request, responder);
}

}  // namespace noria::serve
