#include "noria/weights/change_log.h"

#include <algorithm>

#include "noria/base/error.h"
#include "noria/base/parallel.h"
#include "noria/weights/scan.h"

namespace noria {
namespace {

constexpr std::size_t kPageBytes = std::size_t{1} << 16;
static_assert(kPageBytes % kBlockBytes == 0 && kChunkBytes % kPageBytes == 0);

std::size_t offset_of(std::uint32_t entry) { return entry >> 16; }

// Lists the words that `values` would change when put `offset` bytes into the page.
void list_overwritten(Bytes page, std::size_t offset, Bytes values, const WordFormat& format,
                      std::vector<std::uint32_t>& entries) {
  BlockOffsets changed;
  with_word_type(format, [&]<class Word>(Word) {
    for (std::size_t done = 0; done < values.size(); done += kBlockBytes) {
      const Bytes after = slice(values, done, kBlockBytes);
      const Bytes before = page.subspan(offset + done, after.size());
      const std::size_t count = scan_kernels().find_changes(before, after, sizeof(Word), changed);
      for (const std::size_t i : std::span(changed).first(count)) {
        entries.push_back(((offset + done) / sizeof(Word) + i) << 16 | load_word<Word>(before, i));
      }
    }
  });
}

std::size_t element_bytes(const TensorView& tensor) {
  if (dtype_bits(tensor.dtype) < 8) throw BadInput("tensor {} has elements of less than a byte", tensor.name);
  return dtype_bits(tensor.dtype) / 8;
}

}  // namespace

// `live` is the page's content before or after those changes.
void ChangeLog::Page::add_later(std::span<const std::uint32_t> later, Bytes live, std::size_t word_bytes) {
  if (later.empty() || !whole.empty()) return;
  std::vector<std::uint32_t> merged(entries.size() + later.size());
  const auto end = std::set_union(entries.begin(), entries.end(), later.begin(), later.end(), merged.begin(),
                                  [](std::uint32_t a, std::uint32_t b) { return offset_of(a) < offset_of(b); });
  entries = std::vector(merged.begin(), end);
  if (entries.size() * sizeof entries[0] > live.size()) {
    std::vector<std::byte> old(live.begin(), live.end());
    undo(0, old, word_bytes);
    whole = std::move(old);
    entries = std::vector<std::uint32_t>();
  }
}

void ChangeLog::Page::undo(std::size_t offset, MutableBytes part, std::size_t word_bytes) const {
  if (!whole.empty()) {
    std::memcpy(part.data(), &whole[offset], part.size());
    return;
  }
  const std::size_t first = offset / word_bytes;
  const std::size_t end = first + part.size() / word_bytes;
  // A tile's rows each come here, so the search has no branch to mispredict.
  const std::uint32_t* entry = entries.data();
  for (std::size_t count = entries.size(); count > 1; count -= count / 2) {
    entry += static_cast<std::size_t>(offset_of(entry[count / 2 - 1]) < first) * (count / 2);
  }
  with_word_type({.bytes = word_bytes}, [&]<class Word>(Word) {
    for (; entry != entries.data() + entries.size() && offset_of(*entry) < end; ++entry) {
      if (offset_of(*entry) >= first) store_word(part, offset_of(*entry) - first, static_cast<Word>(*entry));
    }
  });
}

ChangeLog::ChangeLog(const LiveWeights& live) : live_(&live), first_pages_{0} {
  for (const TensorView& tensor : live.tensors()) {
    first_pages_.push_back(first_pages_.back() + (tensor.data.size() + kPageBytes - 1) / kPageBytes);
  }
  pages_ = std::vector<Page>(first_pages_.back());
}

ChangeLog::Page& ChangeLog::page_at(std::size_t tensor, std::size_t offset) {
  return pages_[first_pages_[tensor] + offset / kPageBytes];
}

void ChangeLog::write(std::size_t tensor, std::size_t first_element, Bytes values) {
  const TensorView& view = live_->tensors().at(tensor);
  const std::size_t width = first_element == 0 && values.size() == view.data.size() ? 1 : element_bytes(view);
  if (first_element > view.elements() || values.size() % width != 0 ||
      values.size() > view.data.size() - first_element * width) {
    throw BadInput("{} bytes from element {} on do not fit tensor {}, which is {}", values.size(), first_element,
                   view.name, view.describe());
  }
  const std::size_t begin = first_element * width;
  const std::size_t end = begin + values.size();
  if (begin == end) return;
  const std::size_t first_page = begin / kPageBytes;
  parallel_for((end - 1) / kPageBytes + 1 - first_page, [&](std::size_t i) {
    const std::size_t from = std::max(begin, (first_page + i) * kPageBytes);
    write_page(tensor, from, slice(values, from - begin, kPageBytes - from % kPageBytes));
  });
}

void ChangeLog::write_page(std::size_t tensor, std::size_t offset, Bytes values) {
  const TensorView& view = live_->tensors()[tensor];
  const WordFormat format = WordFormat::of(view.dtype);
  const Bytes live = slice(view.data, offset - offset % kPageBytes, kPageBytes);
  Page& page = page_at(tensor, offset);
  const std::lock_guard lock(page.mutex);
  std::vector<std::uint32_t> overwritten;
  list_overwritten(live, offset % kPageBytes, values, format, overwritten);
  if (overwritten.empty()) return;
  page.add_later(overwritten, live, format.bytes);
  std::memcpy(&LiveWeights::writable(view.data)[offset], values.data(), values.size());
}

void ChangeLog::write_at(std::size_t tensor, std::span<const std::int64_t> rising_positions, Bytes values) {
  const TensorView& view = live_->tensors().at(tensor);
  const std::size_t width = element_bytes(view);
  const auto& positions = rising_positions;
  if (values.size() != positions.size() * width ||
      std::ranges::adjacent_find(positions, std::greater_equal()) != positions.end() ||
      (!positions.empty() &&
       (positions.front() < 0 || static_cast<std::size_t>(positions.back()) >= view.elements()))) {
    throw BadInput("positions in tensor {} must rise, lie inside {} and have one value each", view.name,
                   view.describe());
  }
  const WordFormat format = WordFormat::of(view.dtype);
  for (std::size_t first = 0, last = 0; first < positions.size(); first = last) {
    const std::size_t start = positions[first] * width / kPageBytes * kPageBytes;
    const Bytes live = slice(view.data, start, kPageBytes);
    Page& page = page_at(tensor, start);
    const std::lock_guard lock(page.mutex);
    std::vector<std::uint32_t> overwritten;
    for (; last < positions.size() && positions[last] * width < start + kPageBytes; ++last) {
      list_overwritten(live, positions[last] * width - start, values.subspan(last * width, width), format, overwritten);
    }
    page.add_later(overwritten, live, format.bytes);
    for (std::size_t i = first; i < last; ++i) {
      std::memcpy(&LiveWeights::writable(view.data)[positions[i] * width], &values[i * width], width);
    }
  }
}

void ChangeLog::prepend(ChangeLog&& earlier) {
  parallel_for(live_->tensors().size(), [&](std::size_t tensor) {
    const TensorView& view = live_->tensors()[tensor];
    const std::size_t word_bytes = WordFormat::of(view.dtype).bytes;
    for (std::size_t offset = 0; offset < view.data.size(); offset += kPageBytes) {
      Page& first = earlier.page_at(tensor, offset);
      Page& second = page_at(tensor, offset);
      if (second.whole.empty()) {
        first.add_later(second.entries, slice(view.data, offset, kPageBytes), word_bytes);
        second.entries = std::move(first.entries);
        second.whole = std::move(first.whole);
      } else {
        first.undo(0, second.whole, word_bytes);
      }
    }
  });
}

Bytes ChangeLog::old_bytes(std::size_t tensor, std::size_t offset, MutableBytes scratch) const {
  const TensorView& view = live_->tensors()[tensor];
  const Bytes live = view.data.subspan(offset, scratch.size());
  const Page* page = &pages_[first_pages_[tensor] + offset / kPageBytes];
  if (offset % kPageBytes + live.size() <= kPageBytes && page->entries.empty() && page->whole.empty()) return live;
  std::memcpy(scratch.data(), live.data(), live.size());
  for (std::size_t done = 0; done < scratch.size(); ++page) {
    const std::size_t in_page = (offset + done) % kPageBytes;
    const MutableBytes part = slice(scratch, done, kPageBytes - in_page);
    page->undo(in_page, part, WordFormat::of(view.dtype).bytes);
    done += part.size();
  }
  return scratch;
}

Delta ChangeLog::encode(const Tiles& tiles) const {
  const auto old_content = [&](std::size_t index, std::size_t offset, MutableBytes scratch) -> Bytes {
    const Tiles::Part& part = tiles.parts()[index];
    const std::size_t tensor = part.tile->holder - live_->tensors().data();
    const Strides& strides = part.tile->strides;
    if (strides.is_contiguous()) return old_bytes(tensor, strides.place_of(part.offset + offset), scratch);
    strides.each_run(part.offset + offset, scratch.size(),
                     [&](std::size_t place, std::size_t done, std::size_t length) {
                       const Bytes old = old_bytes(tensor, place, scratch.subspan(done, length));
                       if (old.data() != &scratch[done]) std::memcpy(&scratch[done], old.data(), length);
                     });
    return scratch;
  };
  return Delta::encode(old_content, tiles);
}

}  // namespace noria
