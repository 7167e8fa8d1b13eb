#include "noria/sync/manifest.h"

#include "fuzzer.h"
#include "noria/store/bucket.h"

// Whatever is accepted can be written and read again, and names only keys of its own version.
void noria::fuzz(Bytes input) {
  version_of_key(text_of(input));
  const Manifest manifest = Manifest::parse(text_of(input), "input");
  require(Manifest::parse(manifest.serialize(), "written") == manifest);
  require(version_of_key(manifest.key()) == manifest.id.version);
  for (const ObjectRef& object : manifest.objects) {
    require(is_valid_key(manifest.key_of(object)) && version_of_key(manifest.key_of(object)) == manifest.id.version);
  }
}
