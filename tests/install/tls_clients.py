"""`tls_clients.py PEM` serves HTTPS with that certificate, and says whether each of Noria's clients accepts it."""

import os
import socket
import ssl
import subprocess
import sys

context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(sys.argv[1])


def verdict(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(120)
        url = f"https://127.0.0.1:{server.getsockname()[1]}"
        aws = {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "secret"}
        environment = os.environ | aws | {"AWS_EC2_METADATA_DISABLED": "true"}
        command = [sys.executable, "-m", "noria", *(word.format(url=url) for word in arguments)]
        with subprocess.Popen(command, env=environment, stdout=sys.stderr) as client:
            try:
                with context.wrap_socket(server.accept()[0], server_side=True) as connection:
                    return "accepted" if connection.recv(4) == b"GET " else "refused"
            except (ssl.SSLError, ConnectionError):
                return "refused"
            finally:
                client.kill()


print("bucket:", verdict("verify", "s3://bucket/run"))
print("router:", verdict("route", "--port=0", "--upstream={url}"))
