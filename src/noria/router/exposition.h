#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

// Prometheus's text format.
namespace noria::router {

// The values of one metric in a replica's text, one for each set of labels.
std::vector<double> read_samples(std::string_view text, std::string_view name);

// Builds a text in which the samples of each metric are together, as the format demands.
class Exposition {
 public:
  // A name that ends in _total is a counter, and any other a gauge.
  void add(const std::string& name, std::string_view help, double value, std::string_view labels = {});
  // Takes a replica's vllm: and noria: metrics as they are, with one more label.
  void merge(std::string_view text, std::string_view new_label);

  std::string str() const;

 private:
  struct Family {
    std::string help;
    std::string type;
    std::string samples;
  };
  Family& family(std::string_view name);

  std::vector<Family> families_;
  std::unordered_map<std::string, std::size_t> places_;
};

}  // namespace noria::router
