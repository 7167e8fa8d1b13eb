#include "noria/sync/manifest.h"

#include "fuzzer.h"
#include "noria/store/bucket.h"

namespace {

// Without this, no altered manifest of a sharded version would get past its checksum.
std::string with_right_checksum(std::string text) {
  constexpr std::string_view kKey = R"("checksum":")";
  constexpr std::size_t kDigits = 32;
  const std::size_t place = text.find(kKey);
  if (place == std::string::npos) return text;
  text.replace(place + kKey.size(), kDigits, kDigits, '0');
  return text.replace(place + kKey.size(), kDigits, noria::hash_bytes(noria::bytes_of(text)).hex());
}

}  // namespace

// Whatever is accepted can be written and read again, and names only keys of its own version.
void noria::fuzz(Bytes input) {
  version_of_key(text_of(input));
  const Manifest manifest = Manifest::parse(with_right_checksum(std::string(text_of(input))), "input");
  require(Manifest::parse(manifest.serialize(), "written") == manifest);
  require(version_of_key(manifest.key()) == manifest.id.version);
  for (const ObjectRef& object : manifest.objects) {
    require(is_valid_key(manifest.key_of(object)) && version_of_key(manifest.key_of(object)) == manifest.id.version);
  }
}
