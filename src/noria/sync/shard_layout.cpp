#include "noria/sync/shard_layout.h"

#include <algorithm>

#include "noria/base/error.h"
#include "noria/sync/record.h"

namespace noria {
namespace {

using Placement = ShardLayout::Placement;

constexpr std::size_t kMostDimensions = 16;
// Low enough that no sum over tensors overflows.
constexpr std::uint64_t kMostElements = std::uint64_t{1} << 36;

void check_covers_once(const std::string& name, const Placement& placement) {
  const Box whole = Box::whole(placement.shape);
  std::vector<const Box*> boxes;
  std::uint64_t elements = 0;
  for (const auto& [rank, box] : placement.holders) {
    if (!whole.contains(box) || box.elements() == 0) {
      throw BadInput("rank {} holds {} of tensor {}, which is {}", rank, box.describe(), name, whole.describe());
    }
    boxes.push_back(&box);
    elements += box.elements();
  }
  std::ranges::sort(boxes, {}, [](const Box* box) -> const Box& { return *box; });
  for (auto first = boxes.begin(); first != boxes.end(); ++first) {
    for (const Box* later : std::span(first + 1, boxes.end())) {
      if (!later->size.empty() && later->offset[0] >= (*first)->offset[0] + (*first)->size[0]) break;
      if (later->overlap(**first)) {
        throw BadInput("ranks hold {} and {} of tensor {}, which overlap", (*first)->describe(), later->describe(),
                       name);
      }
    }
  }
  if (elements != whole.elements()) {
    throw BadInput("the ranks hold {} of the {} elements of tensor {}", elements, whole.elements(), name);
  }
}

void check_placement(const std::string& name, const Placement& placement) {
  const auto& [shape, holders, cut] = placement;
  const auto is_wild = [](std::int64_t extent) { return static_cast<std::uint64_t>(extent) > kMostElements; };
  if (shape.size() > kMostDimensions || std::ranges::any_of(shape, is_wild) ||
      TensorSpec{name, Dtype::kU8, shape}.byte_size().value_or(UINT64_MAX) > kMostElements) {
    throw BadInput("tensor {} has over {} dimensions or {} elements", name, kMostDimensions, kMostElements);
  }
  if (cut.parts == 0 || cut.parts > kMostShards || cut.index >= (cut.dim ? 1 : cut.parts) ||
      (cut.dim && (*cut.dim >= shape.size() || shape[*cut.dim] % cut.parts != 0))) {
    throw BadInput("tensor {}, of shape [{}], cannot be {} {}", name, fmt::join(shape, ", "),
                   cut.dim ? fmt::format("cut evenly along dimension {} among", *cut.dim)
                           : fmt::format("given to worker {} of", cut.index),
                   cut.parts);
  }
  check_covers_once(name, placement);
}

void check_dtype(const TensorSpec& tensor) {
  if (dtype_bits(tensor.dtype) < 8) throw BadInput("tensor {} has elements of less than a byte", tensor.name);
}

// Calls visit(share, overlap) for each share that has some of the box.
template <class Visit>
void each_share(const Placement& placement, const Box& box, const Visit& visit) {
  const Cut& cut = placement.cut;
  if (box.elements() == 0) return;
  if (!cut.dim) return visit(Share{cut.parts, cut.index}, box);
  const std::int64_t width = placement.shape[*cut.dim] / cut.parts;
  const std::int64_t begin = box.offset[*cut.dim], end = begin + box.size[*cut.dim];
  Box part = box;
  for (std::int64_t index = begin / width; index * width < end; ++index) {
    part.offset[*cut.dim] = std::max(begin, index * width);
    part.size[*cut.dim] = std::min(end, (index + 1) * width) - part.offset[*cut.dim];
    visit(Share{cut.parts, static_cast<std::uint32_t>(index)}, part);
  }
}

Shape read_shape(const record::json& list) {
  Shape shape;
  for (const record::json& extent : list.get_ref<const record::json::array_t&>()) {
    if (!extent.is_number_unsigned()) throw Corrupt("a shape has something other than a whole number");
    shape.push_back(extent.get<std::int64_t>());
  }
  return shape;
}

Placement read_placement(const record::json& entry, std::uint32_t ranks) {
  Placement placement{read_shape(entry.at("shape")), {}, {}};
  placement.cut.parts = record::read_count(entry, "parts", kMostShards);
  placement.cut.index = record::read_count(entry, "index", kMostShards);
  if (entry.contains("dim")) placement.cut.dim = record::read_count(entry, "dim", kMostDimensions);
  for (const record::json& holder : entry.at("holders").get_ref<const record::json::array_t&>()) {
    placement.holders[record::read_count(holder, "rank", ranks - 1)] = {read_shape(holder.at("offset")),
                                                                        read_shape(holder.at("size"))};
  }
  return placement;
}

record::json write_placement(const Placement& placement) {
  record::json entry = {{"shape", placement.shape},
                        {"parts", placement.cut.parts},
                        {"index", placement.cut.index},
                        {"holders", record::json::array()}};
  if (placement.cut.dim) entry["dim"] = *placement.cut.dim;
  for (const auto& [rank, box] : placement.holders) {
    entry["holders"].push_back({{"rank", rank}, {"offset", box.offset}, {"size", box.size}});
  }
  return entry;
}

}  // namespace

ShardLayout ShardLayout::of(const std::vector<std::vector<Part>>& ranks, const std::map<std::string, Cut>& cuts) {
  if (ranks.empty() || ranks.size() > kMostShards) throw BadInput("there must be 1 to {} ranks", kMostShards);
  struct Claims {
    const TensorSpec* spec;
    std::map<Box, std::vector<std::uint32_t>> ranks;
  };
  std::map<std::string, Claims> claims;
  for (std::uint32_t rank = 0; rank < ranks.size(); ++rank) {
    for (const auto& [whole, box] : ranks[rank]) {
      Claims& known = claims.try_emplace(whole.name, Claims{&whole, {}}).first->second;
      if (*known.spec != whole) {
        throw BadInput("tensor {} is {} on rank {}, and {} on an earlier one", whole.name, whole.describe(), rank,
                       known.spec->describe());
      }
      if (box.elements() > 0) known.ranks[box].push_back(rank);
    }
  }

  ShardLayout layout;
  layout.ranks_ = ranks.size();
  std::map<Placement, std::shared_ptr<const Placement>> distinct;
  // Counts only what could have gone to another rank.
  std::vector<std::uint64_t> load(ranks.size());
  for (const auto& [name, known] : claims) {
    check_dtype(*known.spec);
    Placement placement{known.spec->shape, {}, cuts.contains(name) ? cuts.at(name) : Cut()};
    for (const auto& [box, holders] : known.ranks) {
      const std::uint32_t rank = std::ranges::min(holders, {}, [&](std::uint32_t holder) { return load[holder]; });
      if (holders.size() > 1) load[rank] += box.elements();
      placement.holders[rank] = box;
    }
    std::shared_ptr<const Placement>& shared = distinct[placement];
    if (!shared) {
      check_placement(name, placement);
      shared = std::make_shared<const Placement>(std::move(placement));
    }
    layout.tensors_.push_back({*known.spec, shared});
  }
  return layout;
}

ShardLayout ShardLayout::parse(std::string_view text, const std::string& origin) {
  const auto read = [](const record::json& root) {
    ShardLayout layout;
    layout.ranks_ = record::read_count(root, "ranks", kMostShards);
    std::vector<std::shared_ptr<const Placement>> placements;
    try {
      for (const record::json& entry : root.at("placements").get_ref<const record::json::array_t&>()) {
        placements.push_back(std::make_shared<const Placement>(read_placement(entry, layout.ranks_)));
        check_placement(fmt::format("placement {}", placements.size() - 1), *placements.back());
      }
      if (layout.ranks_ == 0 || placements.empty()) throw Corrupt("it has no rank or no placement");
      for (const auto& [name, entry] : root.at("tensors").get_ref<const record::json::object_t&>()) {
        const std::optional<Dtype> dtype = parse_dtype(entry.at("dtype").get<std::string>());
        if (!dtype) throw Corrupt("tensor {} has an unknown dtype", name);
        const auto& placement = placements[record::read_count(entry, "placement", placements.size() - 1)];
        check_dtype(layout.tensors_.emplace_back(Tensor{{name, *dtype, placement->shape}, placement}));
      }
    } catch (const BadInput& error) {
      throw Corrupt("{}", error.what());
    }
    if (layout.tensors_.empty()) throw Corrupt("it has no tensor");
    return layout;
  };
  return record::parse(text, origin, read, kShardedFormat);
}

std::string ShardLayout::serialize() const {
  record::json root = {{"format_version", kShardedFormat}, {"ranks", ranks_}};
  std::map<const Placement*, std::size_t> numbers;
  for (const Tensor& tensor : tensors_) {
    const auto [number, is_new] = numbers.try_emplace(tensor.placement.get(), numbers.size());
    if (is_new) root["placements"].push_back(write_placement(*tensor.placement));
    root["tensors"][tensor.name] = {{"dtype", dtype_name(tensor.dtype)}, {"placement", number->second}};
  }
  return root.dump() + '\n';
}

const ShardLayout::Tensor& ShardLayout::at(const std::string& name) const {
  const auto found = std::ranges::lower_bound(tensors_, name, {}, &Tensor::name);
  if (found == tensors_.end() || found->name != name) {
    throw BadInput("tensor {} is in this model but not in the published weights", name);
  }
  return *found;
}

std::uint64_t ShardLayout::bytes() const {
  std::uint64_t total = 0;
  for (const Tensor& tensor : tensors_) total += tensor.byte_size().value();
  return total;
}

std::vector<ShardLayout::Cell> ShardLayout::cells() const { return select({}, nullptr); }

std::vector<ShardLayout::Cell> ShardLayout::cells_of(std::uint32_t rank) const { return select(rank, nullptr); }

std::vector<ShardLayout::Cell> ShardLayout::cells_for(const Boxes& wanted) const {
  const std::set<Share> shares = shares_in(wanted);
  return select({}, &shares);
}

Boxes ShardLayout::covering(const Boxes& wanted) const {
  for (Boxes boxes = wanted;;) {
    const std::set<Share> shares = shares_in(boxes);
    Boxes grown;
    for (const Tensor& tensor : tensors_) {
      each_share(*tensor.placement, Box::whole(tensor.shape), [&](const Share& share, const Box& part) {
        if (!shares.contains(share)) return;
        Box& box = grown.try_emplace(tensor.name, part).first->second;
        box = box.hull(part);
      });
    }
    // A box around two shares takes in those between them.
    if (grown == boxes) return boxes;
    boxes = std::move(grown);
  }
}

std::set<Share> ShardLayout::shares_in(const Boxes& wanted) const {
  std::set<Share> shares;
  for (const auto& [name, box] : wanted) {
    const Tensor& tensor = at(name);
    if (box.elements() > 0 && !Box::whole(tensor.shape).contains(box)) {
      throw BadInput("{} is no part of tensor {}, which is published as {}", box.describe(), name, tensor.describe());
    }
    each_share(*tensor.placement, box, [&](const Share& share, const Box&) { shares.insert(share); });
  }
  return shares;
}

std::vector<ShardLayout::Cell> ShardLayout::select(std::optional<std::uint32_t> rank,
                                                   const std::set<Share>* shares) const {
  std::map<std::pair<std::uint32_t, Share>, Cell> found;
  for (const Tensor& tensor : tensors_) {
    for (const auto& holder : tensor.placement->holders) {
      if (rank && holder.first != *rank) continue;
      each_share(*tensor.placement, holder.second, [&](const Share& share, const Box& part) {
        if (shares != nullptr && !shares->contains(share)) return;
        Cell& cell = found.try_emplace({holder.first, share}, Cell{holder.first, share, {}}).first->second;
        cell.boxes.emplace_back(&tensor, part);
      });
    }
  }
  std::vector<Cell> cells;
  cells.reserve(found.size());
  for (auto& [key, cell] : found) cells.push_back(std::move(cell));
  return cells;
}

std::string layout_key(const Hash& layout) { return fmt::format("layouts/{}.json", layout.hex()); }

}  // namespace noria
