"""A server of the OpenAI API that echoes its prompt at once. Its second argument plants a fault."""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

port, fault = int(sys.argv[1]), sys.argv[2]


class Handler(BaseHTTPRequestHandler):
    def answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.answer(200, json.dumps({"data": [{"id": "m"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if fault == "refuse" or body.get("model") != "m":
            return self.answer(400, "no such model")
        chunks = [{"choices": [{"delta": {"content": body["messages"][0]["content"]}}]}]
        if fault != "uncounted":
            chunks.append({"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": body["max_tokens"]}})
        self.answer(200, "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks))


ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()
