#include "noria/weights/safetensors.h"

#include "noria/base/error.h"
#include "noria/base/files.h"
#include "noria/weights/checkpoint.h"
#include "support/temp_dir.h"
#include "support/throws.h"

namespace noria {
namespace {

using testing::Fails;

std::string file_with(const std::string& header, std::size_t data_bytes) {
  const std::uint64_t size = header.size();
  return std::string(text_of(std::as_bytes(std::span(&size, 1)))) + header + std::string(data_bytes, 'x');
}

std::string entry(const std::string& name, const std::string& dtype, const std::string& shape,
                  const std::string& range) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{}]}})", name, dtype, shape, range);
}

const std::vector<TensorView> kTensors = {{{"bytes", Dtype::kU8, {3}}, bytes_of("abc")},
                                          {{"empty", Dtype::kBF16, {0, 5}}, {}},
                                          {{"nibbles", Dtype::kF4, {2}}, bytes_of("n")},
                                          {{"scalar \"é\"", Dtype::kF64, {}}, bytes_of("12345678")}};

TEST(Safetensors, ReadsWhatItWritesAndAlignsIt) {
  const testing::TempDir dir;
  save_safetensors(kTensors, {{"format", "pt"}}, dir / "a.safetensors");
  const Safetensors file = Safetensors::open(dir / "a.safetensors");
  EXPECT_EQ(file.metadata(), (Metadata{{"format", "pt"}}));
  ASSERT_EQ(file.tensors().size(), kTensors.size());
  for (const TensorView& expected : kTensors) {
    const TensorView* found = file.find(expected.name);
    ASSERT_NE(found, nullptr);
    EXPECT_EQ(found->describe(), expected.describe());
    EXPECT_EQ(text_of(found->data), text_of(expected.data));
  }
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(file.tensors().back().data.data()) % 8, 0);
  EXPECT_EQ(file.find("absent"), nullptr);
}

TEST(Safetensors, NamesAFileThatIsCutAnywhere) {
  const std::string whole = serialize_safetensors(kTensors, {});
  for (std::size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THAT([&] { Safetensors::parse(bytes_of(whole).first(size), "the.file"); },
                Fails<Corrupt>("the.file", "cut short"));
  }
}

TEST(Safetensors, RefusesEveryBreachOfTheFormat) {
  const std::string first = entry("a", "U8", "2", "0,2");
  const std::vector<std::pair<std::string, std::string>> cases = {
      {std::string(16, '\xff'), "claims a header"},
      {"version https://git-lfs.github.com/spec/v1", "Git LFS"},
      {file_with("[]", 0), "not a JSON object"},
      {file_with("{", 0), "malformed"},
      {file_with(R"({"__metadata__":{"a":1}})", 0), "malformed"},
      {file_with("{" + first + "}", 3), "after its last tensor"},
      {file_with("{" + first + "," + entry("a", "U8", "2", "2,4") + "}", 4), "twice"},
      {file_with("{" + first + "," + entry("b", "U8", "2", "3,5") + "}", 5), "starts at byte 3"},
      {file_with("{" + first + "," + entry("b", "U8", "2", "1,3") + "}", 3), "starts at byte 1"},
      {file_with("{" + entry("a", "F17", "1", "0,2") + "}", 2), "unknown dtype F17"},
      {file_with("{" + entry("a", "F4", "3", "0,1") + "}", 1), "does not fit"},
      {file_with("{" + entry("a", "U8", "-1,-2", "0,2") + "}", 2), "does not fit"},
      {file_with("{" + entry("a", "U8", "4294967296,4294967296", "0,0") + "}", 0), "does not fit"},
      {file_with("{" + entry("a", "U8", "1000000000000000", "0,1000000000000000") + "}", 1), "cut short"},
  };
  for (const auto& bad : cases) {
    EXPECT_THAT([&] { Safetensors::parse(bytes_of(bad.first), "f"); }, Fails<Corrupt>(bad.second)) << bad.first;
  }
}

TEST(Safetensors, RefusesToWriteAnInvalidFile) {
  EXPECT_THROW(serialize_safetensors(std::vector{kTensors[0], kTensors[0]}, {}), BadInput);
  EXPECT_THROW(serialize_safetensors(std::vector<TensorView>{{{"a", Dtype::kF32, {1}}, bytes_of("abc")}}, {}),
               BadInput);
}

TEST(Checkpoint, JoinsShardsAndNamesWhatIsWrong) {
  const testing::TempDir dir;
  const auto open = [&] { return Checkpoint::open(dir.path()); };
  EXPECT_THAT(open, Fails<NotFound>("no .safetensors file"));
  save_safetensors(std::span(kTensors).last(3), {}, dir / "1-of-2.safetensors");
  EXPECT_THAT(open, Fails<NotFound>(kShardIndexFile));
  write_file(dir.path() / kShardIndexFile,
             R"({"weight_map":{"empty":"1-of-2.safetensors","bytes":"2-of-2.safetensors"}})");
  EXPECT_THAT(open, Fails<NotFound>("2-of-2.safetensors"));
  save_safetensors({}, {}, dir / "2-of-2.safetensors");
  EXPECT_THAT(open, Fails<Corrupt>("lacks tensor bytes"));
  save_safetensors(std::span(kTensors).first(2), {}, dir / "2-of-2.safetensors");
  EXPECT_THAT(open, Fails<Corrupt>("empty appears twice"));
  save_safetensors(std::span(kTensors).first(1), {}, dir / "2-of-2.safetensors");
  const Checkpoint checkpoint = open();
  EXPECT_EQ(checkpoint.tensors().size(), 4);
  EXPECT_EQ(text_of(checkpoint.find("bytes")->data), "abc");
  write_file(dir.path() / kShardIndexFile, R"({"weight_map":{"bytes":"../other.safetensors"}})");
  EXPECT_THAT(open, Fails<Corrupt>("outside its folder"));
}

}  // namespace
}  // namespace noria
