#include "noria/base/error.h"
#include "noria/net/api.h"
#include "noria/serve/fields.h"
#include "noria/serve/routes.h"
#include "noria/sync/manifest.h"

namespace noria::serve {
namespace {

bool query_flag(const net::Request& request, const char* name, bool fallback) {
  const auto found = request.query.find(name);
  if (found == request.query.end()) return fallback;
  const std::string& value = found->second;
  if (value == "true" || value == "True" || value == "1") return true;
  if (value == "false" || value == "False" || value == "0") return false;
  throw BadInput("{} must be true or false", name);
}

PauseMode pause_mode(const net::Request& request) {
  const auto found = request.query.find("mode");
  if (found == request.query.end() || found->second == "abort") return PauseMode::kAbort;
  if (found->second == "wait") return PauseMode::kWait;
  if (found->second == "keep") return PauseMode::kKeep;
  throw BadInput("mode must be abort, wait or keep");
}

std::function<void()> reply_with(const net::Responder& responder, const char* json) {
  return [responder, json] { responder.send(net::json_response(json)); };
}

net::Response refuse(const std::string& message) { return net::error_response(400, message, "InvalidUserInput"); }

net::Response load(const Parts& parts, const std::string& name, const std::string& path, bool in_place) {
  if (name.empty() || path.empty()) return refuse("Both 'lora_name' and 'lora_path' must be provided.");
  const auto old = parts.adapters.find(name);
  // A name from the bucket stands for its weights alone.
  if (name == parts.options.served_model_name || (old && (!in_place || old->path.empty()))) {
    return refuse(fmt::format("The lora adapter '{}' has already been loaded.", name));
  }
  try {
    parts.adapters.load(name, path);
  } catch (const NotFound&) {
    return net::error_response(404, fmt::format("Loading lora {} failed: No adapter found for {}", name, path));
  } catch (const std::exception& error) {
    return net::error_response(500, fmt::format("Loading lora {} failed: {}", name, error.what()));
  }
  return net::text_response(fmt::format("Success: LoRA adapter '{}' added successfully.", name));
}

}  // namespace

void pause(const Parts& parts, const net::Request& request, const net::Responder& responder) {
  parts.engine.pause(pause_mode(request), query_flag(request, "clear_cache", true),
                     reply_with(responder, R"({"status":"paused"})"));
}

void resume(const Parts& parts, const net::Request& /*request*/, const net::Responder& responder) {
  parts.engine.resume(reply_with(responder, R"({"status":"resumed"})"));
}

void reset_prefix_cache(const Parts& parts, const net::Request& request, const net::Responder& responder) {
  parts.engine.reset_cache(query_flag(request, "reset_running_requests", false),
                           reply_with(responder, R"({"success":true})"));
}

void load_lora_adapter(const Parts& parts, const net::Request& request, const net::Responder& responder) {
  const nlohmann::json body = net::parse_json_object(request.body);
  parts.loader.post([&parts, responder, name = field<std::string>(body, "lora_name").value_or(""),
                     path = field<std::string>(body, "lora_path").value_or(""),
                     in_place = field<bool>(body, "load_inplace").value_or(false)] {
    responder.send(load(parts, name, path, in_place));
  });
}

void unload_lora_adapter(const Parts& parts, const net::Request& request, const net::Responder& responder) {
  const std::string name = field<std::string>(net::parse_json_object(request.body), "lora_name").value_or("");
  if (name.empty()) return responder.send(refuse("'lora_name' must be provided."));
  if (!parts.adapters.remove(name)) throw NotFound("The lora adapter '{}' cannot be found.", name);
  responder.send(net::text_response(fmt::format("Success: LoRA adapter '{}' removed successfully.", name)));
}

void nudge(const Parts& parts, const net::Request& request, const net::Responder& responder) {
  const std::optional<Version> version = field<Version>(net::parse_json_object(request.body), "version");
  if (!version || *version < 0 || *version > kMaxVersion) throw BadInput("version must be 0 to {}", kMaxVersion);
  if (parts.follower != nullptr) parts.follower->nudge(*version);
  responder.send(net::json_response("{}"));
}

}  // namespace noria::serve
