// Prints the versions in a bucket: list_versions BUCKET

#include <noria/sync/catalog.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: list_versions BUCKET\n";
    return 2;
  }
  try {
    noria::Catalog catalog = noria::Catalog::of_run(noria::open_bucket(argv[1]));
    for (const std::string& key : catalog.keys()) {
      const noria::Manifest& manifest = catalog.read(key);
      std::cout << manifest.id.version << ' ' << noria::kind_name(manifest.kind) << ' ' << manifest.object_bytes()
                << " bytes\n";
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
