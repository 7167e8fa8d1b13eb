#pragma once

// Private to net/.
#include <openssl/types.h>

#include <functional>
#include <memory>
#include <string>

#include "noria/net/wire.h"

namespace noria::net {

// The client's side of TLS 1.2 or later on a connected socket, which must outlive it. The server's certificate must
// name the host and lead to a root of the system's, or to one in SSL_CERT_FILE or SSL_CERT_DIR.
class TlsStream {
 public:
  using Context = std::shared_ptr<SSL_CTX>;
  using OnBytes = std::function<void(error_code, std::size_t)>;

  // Reads the roots, which takes milliseconds.
  static Context make_context();

  TlsStream(Socket& socket, const Context& context);
  TlsStream(const TlsStream&) = delete;
  TlsStream& operator=(const TlsStream&) = delete;
  ~TlsStream();

  // The failure is empty if the server is verified. One read and one write may be pending after that.
  void handshake(const std::string& host, std::function<void(const std::string& failure)> then);
  void read_some(asio::mutable_buffer buffer, OnBytes then);
  void write(asio::const_buffer buffer, OnBytes then);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace noria::net
