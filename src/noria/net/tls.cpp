#include "noria/net/tls.h"

#include <boost/asio/ssl/context.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <boost/asio/write.hpp>
#include <cstdlib>
#include <filesystem>

#include "noria/base/ca_bundle.h"

namespace noria::net {

namespace ssl = asio::ssl;

struct TlsStream::State {
  State(Socket& socket, SSL* session) : stream(socket, session) {}
  ssl::stream<Socket&> stream;
};

TlsStream::Context TlsStream::make_context() {
  const auto context = std::make_shared<ssl::context>(ssl::context::tls_client);
  SSL_CTX_set_min_proto_version(context->native_handle(), TLS1_2_VERSION);
  context->set_default_verify_paths();
  const bool knows_roots =
      std::getenv("SSL_CERT_FILE") != nullptr || std::filesystem::exists(X509_get_default_cert_file());
  if (!knows_roots && !system_ca_bundle().empty()) context->load_verify_file(system_ca_bundle());
  context->set_verify_mode(ssl::verify_peer);
  return {context, context->native_handle()};
}

TlsStream::TlsStream(Socket& socket, const Context& context) {
  SSL* const session = SSL_new(context.get());
  if (session == nullptr) throw std::bad_alloc();
  state_ = std::make_unique<State>(socket, session);
}

TlsStream::~TlsStream() = default;

void TlsStream::handshake(const std::string& host, std::function<void(const std::string&)> then) {
  SSL* const session = state_->stream.native_handle();
  // An address is checked against the certificate's addresses, and is never sent as a server name.
  const bool is_address = X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(session), host.c_str()) == 1;
  if (!is_address &&
      (SSL_set1_host(session, host.c_str()) != 1 || SSL_set_tlsext_host_name(session, host.c_str()) != 1))
    return then("TLS cannot use that host name");

  state_->stream.async_handshake(ssl::stream_base::client, [session, then = std::move(then)](error_code error) {
    if (!error) return then({});
    const long verdict = SSL_get_verify_result(session);
    then(verdict == X509_V_OK
             ? "the TLS handshake failed: " + error.message()
             : std::string("its certificate is not trusted: ") + X509_verify_cert_error_string(verdict));
  });
}

void TlsStream::read_some(asio::mutable_buffer buffer, OnBytes then) {
  state_->stream.async_read_some(buffer, std::move(then));
}

void TlsStream::write(asio::const_buffer buffer, OnBytes then) {
  asio::async_write(state_->stream, buffer, std::move(then));
}

}  // namespace noria::net
