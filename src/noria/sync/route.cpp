#include "noria/sync/route.h"

#include <algorithm>

#include "noria/base/error.h"
#include "noria/base/mapping.h"
#include "noria/sync/objects.h"

namespace noria {
namespace {

// A long chain has more small ranges than a process may have mappings.
constexpr std::uint64_t kMostRangeOnHeap = 1 << 20;

Safetensors fetch_safetensors(Bucket& bucket, const Manifest& manifest, const ObjectRef& object) {
  const Mapping<Bytes> file = spool([&](const ByteSink& sink) { fetch_object(bucket, manifest, object, sink); });
  return Safetensors::parse(file.bytes, url_of(bucket, manifest.key_of(object)), file.owner);
}

const Section& section_of(const Manifest& manifest, const ShardLayout::Cell& cell) {
  const auto key = [](const auto& item) { return std::pair(item.rank, item.share); };
  const auto found = std::ranges::lower_bound(manifest.sections, key(cell), {}, key);
  if (found == manifest.sections.end() || key(*found) != key(cell)) {
    throw Corrupt("{} lacks a section of rank {} that its layout has", manifest.key(), cell.rank);
  }
  return *found;
}

Mapping<Bytes> fetch_range(Bucket& bucket, const std::string& key, std::uint64_t offset, std::uint64_t size) {
  const auto content = [&](const ByteSink& sink) { bucket.get_range(key, offset, size, sink); };
  Mapping<Bytes> range;
  if (size > kMostRangeOnHeap) {
    range = spool(content);
  } else {
    const auto text = std::make_shared<std::string>();
    content([&](Bytes piece) { *text += text_of(piece); });
    range = {bytes_of(*text), text};
  }
  if (range.bytes.size() != size) throw Corrupt("{} is cut short, before byte {}", url_of(bucket, key), offset + size);
  return range;
}

// One for each cell, not yet checked. Neighbours come in one request.
std::vector<Mapping<Bytes>> fetch_sections(Bucket& bucket, const Manifest& manifest, const Selection& selection) {
  std::vector<const Section*> sections;
  std::vector<std::size_t> starts;
  for (const ShardLayout::Cell& cell : selection.cells) {
    const Section& section = section_of(manifest, cell);
    if (sections.empty() || section.offset == 0 || sections.back() + 1 != &section) starts.push_back(sections.size());
    sections.push_back(&section);
  }
  starts.push_back(sections.size());
  std::vector<Mapping<Bytes>> contents(sections.size());
  const auto fetch_run = [&](std::size_t run) {
    const Section &first = *sections[starts[run]], &last = *sections[starts[run + 1] - 1];
    const Mapping<Bytes> range =
        fetch_range(bucket, manifest.part_key(first.rank), first.offset, last.offset + last.size - first.offset);
    for (std::size_t i = starts[run]; i < starts[run + 1]; ++i) {
      contents[i] = {range.bytes.subspan(sections[i]->offset - first.offset, sections[i]->size), range.owner};
    }
  };
  side_by_side(bucket, starts.size() - 1, fetch_run, manifest.kind == ManifestKind::kDelta);
  return contents;
}

StartingPoint open_base(const Manifest& manifest, const std::filesystem::path& folder) {
  const auto base = std::make_shared<const Checkpoint>(Checkpoint::open(folder));
  std::vector<TensorView> tensors = base->tensors();
  std::erase_if(
      tensors, [&](const TensorView& tensor) { return std::ranges::count(manifest.omitted_tensors, tensor.name) > 0; });
  return {{base}, std::make_shared<const Weights>(tensors), {}};
}

StartingPoint fetch_whole_anchor(Bucket& bucket, const Manifest& manifest) {
  const auto file = std::make_shared<const Safetensors>(
      fetch_safetensors(bucket, manifest, *std::ranges::find(manifest.objects, kWeightsFile, &ObjectRef::file)));
  return {{file}, std::make_shared<const Weights>(file->tensors()), {}};
}

StartingPoint fetch_sharded_anchor(Bucket& bucket, const Manifest& manifest, const Selection& selection) {
  StartingPoint start;
  const std::vector<Mapping<Bytes>> contents = fetch_sections(bucket, manifest, selection);
  for (std::size_t i = 0; i < contents.size(); ++i) {
    std::vector<TensorView> tiles;
    Bytes rest = contents[i].bytes;
    for (const auto& [tensor, box] : selection.cells[i].boxes) {
      const TensorSpec spec{tensor->name, tensor->dtype, box.size};
      if (spec.byte_size() > rest.size()) throw Corrupt("{} has a section that is too short", manifest.key());
      tiles.push_back({spec, rest.first(spec.byte_size().value())});
      rest = rest.subspan(tiles.back().data.size());
    }
    const auto weights = std::make_shared<const Weights>(tiles);
    start.owners.insert(start.owners.end(), {contents[i].owner, weights});
    start.cells.emplace_back(*weights);
  }
  return start;
}

Files fetch_model_files(Bucket& bucket, Manifest anchor) {
  std::set<std::string> weights = {std::string(kWeightsFile)};
  for (const Section& section : anchor.sections) weights.insert(part_file(section.rank));
  std::erase_if(anchor.objects, [&](const ObjectRef& object) { return weights.contains(object.file); });
  return fetch_files(bucket, anchor);
}

std::vector<Hash> results_of(const Manifest& manifest, const Selection* selection) {
  return selection != nullptr ? selection->hashes_in(manifest) : std::vector{manifest.id.weights_hash.value()};
}

std::vector<Tiles> cells_in(const Holding& holding, const Selection* selection) {
  std::vector<Tiles> cells;
  if (selection == nullptr) {
    cells.emplace_back(holding.weights);
  } else {
    holding.check_fits(selection->layout);
    for (const ShardLayout::Cell& cell : selection->cells) cells.push_back(holding.tiles_of(cell));
  }
  return cells;
}

std::uint64_t bytes_fetched(const Manifest& manifest, const Selection* selection) {
  if (selection == nullptr) return manifest.object_bytes();
  std::uint64_t total = 0;
  for (const ShardLayout::Cell& cell : selection->cells) total += section_of(manifest, cell).size;
  return total;
}

}  // namespace

std::vector<Hash> Selection::hashes_in(const Manifest& manifest) const {
  std::vector<Hash> hashes;
  hashes.reserve(cells.size());
  for (const ShardLayout::Cell& cell : cells) hashes.push_back(section_of(manifest, cell).hash);
  return hashes;
}

ShardLayout fetch_layout(Bucket& bucket, const Hash& layout) {
  const std::string key = layout_key(layout), text = fetch_record(bucket, key);
  if (hash_bytes(bytes_of(text)) != layout) throw Corrupt("{} does not match its name", url_of(bucket, key));
  return ShardLayout::parse(text, url_of(bucket, key));
}

std::shared_ptr<const Selection> Selector::select(Bucket& bucket, const Manifest& manifest) {
  if (!manifest.layout) return nullptr;
  if (!last_ || last_->layout_hash != manifest.layout) {
    const auto fresh = std::make_shared<Selection>(
        Selection{*manifest.layout, fetch_layout(bucket, *manifest.layout), {}, wanted_.has_value()});
    fresh->cells = wanted_ ? fresh->layout.cells_for(*wanted_) : fresh->layout.cells();
    last_ = fresh;
  }
  return last_;
}

StartingPoint fetch_starting_point(Bucket& bucket, const Manifest& manifest, const Selection* selection,
                                   const BaseResolver& resolve_base) {
  const bool is_base = manifest.kind == ManifestKind::kBase;
  const std::filesystem::path folder = is_base ? resolve_base(manifest.base_model) : "";
  StartingPoint start = is_base                ? open_base(manifest, folder)
                        : selection == nullptr ? fetch_whole_anchor(bucket, manifest)
                                               : fetch_sharded_anchor(bucket, manifest, *selection);
  if (selection == nullptr || !selection->is_partial) {
    start.model_files = is_base ? read_model_files(folder) : fetch_model_files(bucket, manifest);
  }
  if (start.whole) start.cells = cells_in({*start.whole}, selection);
  if (std::ranges::equal(start.cells, results_of(manifest, selection), {}, &Tiles::hash)) return start;
  if (is_base)
    throw BadInput("the weights in {} are not those of the run's base model, {}", folder.string(), manifest.base_model);
  throw Corrupt("the weights of {} do not have the hash that it names", url_of(bucket, manifest.key()));
}

std::vector<Delta> fetch_deltas(Bucket& bucket, const Manifest& manifest, const Selection* selection) {
  std::vector<Delta> deltas;
  if (selection == nullptr) {
    deltas.emplace_back(fetch_safetensors(bucket, manifest, manifest.objects.front()));
  } else {
    for (const auto& [bytes, owner] : fetch_sections(bucket, manifest, *selection)) {
      const std::string origin = url_of(bucket, manifest.part_key(selection->cells[deltas.size()].rank));
      deltas.emplace_back(Safetensors::parse(bytes, origin, owner));
    }
  }
  const std::vector<Hash> results = results_of(manifest, selection);
  for (std::size_t i = 0; i < deltas.size(); ++i) {
    const DeltaHeader& header = deltas[i].header();
    if (header.result_hash != results[i] ||
        (selection == nullptr && header.base_hash != manifest.parent->weights_hash)) {
      throw Corrupt("{} is not the delta that its manifest describes", deltas[i].origin());
    }
  }
  return deltas;
}

void Route::begin_at(const Manifest& manifest, StartingPoint point) {
  start = std::move(point);
  append(manifest, {});
}

void Route::append(const Manifest& manifest, const std::vector<Delta>& step) {
  results = results_of(manifest, selection.get());
  deltas.resize(results.size());
  for (std::size_t i = 0; i < step.size(); ++i) deltas[i].push_back(step[i]);
  bytes += bytes_fetched(manifest, selection.get());
}

std::vector<Replay> Route::replays_on(const Holding& live) const {
  if (results.empty()) return {};
  if (start && !selection) check_same_layout(*start->whole, "the published weights", live.weights, "this model");
  std::vector<Replay> replays;
  for (Tiles& cell : cells_in(live, selection.get())) {
    const std::size_t i = replays.size();
    replays.push_back({std::move(cell), start ? &start->cells[i] : nullptr, deltas[i], results[i]});
  }
  return replays;
}

std::vector<TensorSpec> Route::specs() const {
  if (selection) return {selection->layout.tensors().begin(), selection->layout.tensors().end()};
  return {start->whole->tensors().begin(), start->whole->tensors().end()};
}

}  // namespace noria
