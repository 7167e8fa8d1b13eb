#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>

namespace noria::store {

// The value of an environment variable, or nothing.
using Environment = std::function<std::string(const std::string& name)>;
std::string process_environment(const std::string& name);

// One profile of the AWS config and credentials files. It reads them when it is made.
class AwsProfile {
 public:
  // Throws BadInput if AWS_PROFILE names one that neither file has.
  explicit AwsProfile(const Environment& environment);

  const std::string& name() const { return name_; }
  // Empty if unset. A nested setting is named as in "s3.addressing_style".
  std::string get(const std::string& setting) const;
  // Reads the files again.
  void reload();

 private:
  std::string name_;
  std::filesystem::path config_file_;
  std::filesystem::path credentials_file_;
  std::map<std::string, std::string> settings_;
};

}  // namespace noria::store
