noria_library(net
  SOURCES api.cpp base64.cpp client.cpp deadline.cpp event_loop.cpp link.cpp message.cpp model_list.cpp
          open_files.cpp prometheus.cpp server.cpp tls.cpp url.cpp
  LINKS noria_base nlohmann_json::nlohmann_json
  PRIVATE_LINKS Boost::headers OpenSSL::SSL)
