"""An RFC 3161 authority on loopback, whose replies `openssl ts` makes."""

import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

CONFIGURATION = """
[req]
distinguished_name = name
[name]
[root]
basicConstraints = critical,CA:true
[stamping]
extendedKeyUsage = critical,timeStamping
[tsa]
default_tsa = authority
[authority]
serial = serial
signer_cert = signer.pem
signer_key = signer.key
signer_digest = sha256
default_policy = 1.2.3.4.1
digests = sha256
clock_precision_digits = 6
ess_cert_id_alg = sha256
"""


class Authority:
    def __init__(self, folder):
        self.folder, self.root, self.queries = folder, folder / "root.pem", []
        self.answer = self.sign
        (folder / "openssl.cnf").write_text(CONFIGURATION)
        key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -config openssl.cnf"
        self.openssl(f"req -x509 {key} -extensions root -subj /CN=test-root -keyout root.key -out root.pem")
        self.openssl(f"req -new {key} -subj /CN=test-authority -keyout signer.key -out signer.csr")
        self.openssl(
            "x509 -req -in signer.csr -CA root.pem -CAkey root.key -set_serial 1 -days 1 "
            "-extfile openssl.cnf -extensions stamping -out signer.pem"
        )

    def openssl(self, arguments):
        command = ["openssl", *arguments.split()]
        return subprocess.run(command, cwd=self.folder, capture_output=True, check=True).stdout

    def sign(self, query):
        (self.folder / "query.tsq").write_bytes(query)
        return 200, self.openssl("ts -reply -config openssl.cnf -queryfile query.tsq")

    @contextmanager
    def serving(self):
        authority = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                query = self.rfile.read(int(self.headers["Content-Length"] or 0))
                authority.queries.append((self.path, self.headers["Content-Type"], query))
                status, reply = authority.answer(query)
                self.send_response(status)
                self.send_header("Location", "/elsewhere")
                self.end_headers()
                self.wfile.write(reply)

            do_GET = do_POST

            def log_message(self, *arguments):
                pass

        with HTTPServer(("127.0.0.1", 0), Handler) as server:
            self.url = f"http://127.0.0.1:{server.server_port}/tsr"
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield self
            finally:
                server.shutdown()
