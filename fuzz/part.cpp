#include "fuzzer.h"
#include "noria/store/directory_bucket.h"
#include "noria/sync/chain.h"
#include "noria/sync/rebuilt_weights.h"

namespace noria {
namespace {

// The sharded fixture, in which the input stands in for the first rank's delta.
class AlteredBucket final : public Bucket {
 public:
  explicit AlteredBucket(Bytes part) : part_(part) {}

  std::string url() const override { return real_.url(); }
  bool put(const std::string&, const ByteSource&) override { return false; }
  void get(const std::string& key, const ByteSink& sink) override {
    key.ends_with("/delta/" + part_file(0)) ? sink(part_) : real_.get(key, sink);
  }
  std::vector<std::string> list(const std::string& folder) override { return real_.list(folder); }
  void remove(const std::string&) override {}

 private:
  DirectoryBucket real_{"tests/fixtures/buckets/sharded-2"};
  Bytes part_;
};

}  // namespace

// A version either cannot be rebuilt, or has its hash. Run it from the repository's root.
void fuzz(Bytes input) {
  Catalog catalog = Catalog::of_run(std::make_shared<AlteredBucket>(input));
  const VersionId id = catalog.read(manifest_key(1)).id;
  const RebuiltWeights rebuilt(ChainReader(catalog, local_base({})).fetch(id, {}), id);
  static const Hash first = Weights(rebuilt.tensors()).hash();
  require(Weights(rebuilt.tensors()).hash() == first);
}

}  // namespace noria
