#include "fuzzer.h"
#include "noria/sync/shard_layout.h"

// Whatever is accepted can be written and read again, and its cells hold every element once.
void noria::fuzz(Bytes input) {
  const ShardLayout layout = ShardLayout::parse(text_of(input), "input");
  const std::string text = layout.serialize();
  require(ShardLayout::parse(text, "written").serialize() == text);
  std::uint64_t bytes = 0;
  for (const ShardLayout::Cell& cell : layout.cells()) {
    require(cell.rank < layout.ranks() && cell.share.index < cell.share.parts);
    for (const auto& [tensor, box] : cell.boxes) {
      require(Box::whole(tensor->shape).contains(box));
      bytes += box.elements() * (dtype_bits(tensor->dtype) / 8);
    }
  }
  require(bytes == layout.bytes());
}
