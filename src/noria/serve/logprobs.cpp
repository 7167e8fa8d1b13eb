#include "noria/serve/logprobs.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "noria/serve/text_stream.h"

namespace noria::serve {

using nlohmann::json;

std::string Spelling::operator()(Token token) const {
  std::string piece = text.decode && !as_ids ? text.decode({token}) : "";
  // vLLM's spelling for tokens as ids keeps special tokens and parts of characters apart as keys.
  if (piece.empty() || piece.find(kReplacementCharacter) != std::string::npos) return fmt::format("token_id:{}", token);
  return piece;
}

json completion_logprobs(std::span<const Sampled> tokens, const Spelling& spell, std::size_t& offset) {
  json logprobs = json::array(), pieces = json::array(), offsets = json::array(), tops = json::array();
  for (const Sampled& sampled : tokens) {
    const std::string piece = spell(sampled.token);
    json top = json::object();
    for (const auto& [token, logprob] : sampled.top) top[spell(token)] = logprob;
    top[piece] = sampled.logprob;
    logprobs.push_back(sampled.logprob);
    pieces.push_back(piece);
    offsets.push_back(offset);
    tops.push_back(std::move(top));
    offset += piece.size() - std::ranges::count_if(piece, continues_a_character);
  }
  return {{"token_logprobs", logprobs}, {"tokens", pieces}, {"text_offset", offsets}, {"top_logprobs", tops}};
}

json chat_logprobs(std::span<const Sampled> tokens, const Spelling& spell) {
  const auto entry = [&](Token token, float logprob) -> json {
    const std::string piece = spell(token);
    json fields = {
        {"token", piece}, {"logprob", logprob}, {"bytes", std::vector<std::uint8_t>(piece.begin(), piece.end())}};
    // Newer releases of vLLM's token route have this in place of the spelling.
    if (spell.as_ids) fields["token_id"] = token;
    return fields;
  };
  json content = json::array();
  for (const Sampled& sampled : tokens) {
    content.push_back(entry(sampled.token, sampled.logprob));
    json& top = content.back()["top_logprobs"] = json::array();
    for (const auto& [token, logprob] : sampled.top) top.push_back(entry(token, logprob));
  }
  return {{"content", std::move(content)}};
}

json prompt_logprobs(std::size_t length, std::span<const Sampled> scored, const Spelling& spell) {
  json places = json::array_t(length - scored.size());
  for (const Sampled& sampled : scored) {
    json place = json::object();
    const auto put = [&](Token token, float logprob, std::int64_t rank) {
      place[std::to_string(token)] = {{"logprob", logprob}, {"rank", rank}, {"decoded_token", spell(token)}};
    };
    for (std::int64_t rank = 0; const auto& [token, logprob] : sampled.top) put(token, logprob, ++rank);
    put(sampled.token, sampled.logprob, sampled.rank);
    places.push_back(std::move(place));
  }
  return places;
}

}  // namespace noria::serve
