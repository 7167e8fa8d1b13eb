#include "noria/store/aws_profile.h"

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "noria/base/error.h"
#include "noria/base/files.h"
#include "noria/store/text.h"

namespace noria::store {
namespace {

namespace fs = std::filesystem;
using Section = std::map<std::string, std::string>;

// AWS's dialect of INI, in which indented lines belong to a setting without a value above them.
std::map<std::string, Section> read_sections(const fs::path& path) {
  if (std::error_code error; !fs::is_regular_file(path, error)) return {};
  std::string text = read_file(path);
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  if (text.find('\0') != std::string::npos) throw BadInput("{} is not UTF-8 text", path.string());
  std::map<std::string, Section> sections;
  Section* section = nullptr;
  std::string parent;
  std::size_t parent_indent = 0;
  std::istringstream lines(text);
  int number = 0;
  for (std::string raw; std::getline(lines, raw);) {
    ++number;
    const std::string_view line = trimmed(raw);
    if (line.empty() || line.front() == '#' || line.front() == ';') continue;
    if (line.front() == '[') {
      section = &sections[std::string(trimmed(line.substr(1, line.find(']') - 1)))];
      parent.clear();
      continue;
    }
    const std::size_t equals = line.find_first_of("=:");
    // The line is not quoted, since it may be part of a secret.
    if (section == nullptr || equals == std::string_view::npos) {
      throw BadInput("line {} of {} is neither a [section] nor a setting in one", number, path.string());
    }
    std::string name(trimmed(line.substr(0, equals)));
    std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
    const std::string_view value = trimmed(line.substr(equals + 1));
    const std::size_t indent = line.data() - raw.data();
    if (indent <= parent_indent) parent.clear();
    (*section)[parent + name] = value;
    if (parent.empty() && value.empty()) {
      parent = name + '.';
      parent_indent = indent;
    }
  }
  return sections;
}

fs::path locate(const Environment& environment, const std::string& variable, const std::string& usual) {
  const std::string given = environment(variable);
  const std::string path = given.empty() ? "~/.aws/" + usual : given;
  return path.starts_with("~/") ? environment("HOME") + path.substr(1) : path;
}

}  // namespace

std::string process_environment(const std::string& name) {
  const char* const value = std::getenv(name.c_str());
  return value == nullptr ? "" : std::string(trimmed(value));
}

AwsProfile::AwsProfile(const Environment& environment)
    : name_(environment("AWS_PROFILE")),
      config_file_(locate(environment, "AWS_CONFIG_FILE", "config")),
      credentials_file_(locate(environment, "AWS_SHARED_CREDENTIALS_FILE", "credentials")) {
  if (name_.empty()) name_ = environment("AWS_DEFAULT_PROFILE");
  if (name_.empty()) name_ = "default";
  reload();
}

void AwsProfile::reload() {
  auto config = read_sections(config_file_);
  auto credentials = read_sections(credentials_file_);
  if (name_ != "default" && !credentials.contains(name_) && !config.contains("profile " + name_)) {
    throw BadInput("the AWS profile {} is in neither {} nor {}", name_, config_file_.string(),
                   credentials_file_.string());
  }
  // Of two values, the first one merged stays.
  settings_ = std::move(credentials[name_]);
  settings_.merge(config["profile " + name_]);
  if (name_ == "default") settings_.merge(config[name_]);
  settings_.merge(config["services " + get("services")]);
}

std::string AwsProfile::get(const std::string& setting) const {
  const auto found = settings_.find(setting);
  return found == settings_.end() ? "" : found->second;
}

}  // namespace noria::store
