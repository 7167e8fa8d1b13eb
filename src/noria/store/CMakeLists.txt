noria_library(store SOURCES bucket.cpp directory_bucket.cpp LINKS noria_base)
