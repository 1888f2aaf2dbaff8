"""A proxy between one prefiller and one decoder, with the fault that $FAULT_FILE names."""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import Request, urlopen

port, prefiller, decoder = sys.argv[1:]


def post(url, body):
    with urlopen(Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})) as reply:
        return reply.read()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        first = {**body, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        transfer = json.loads(post(prefiller + self.path, first))["kv_transfer_params"]
        fault = Path(os.environ["FAULT_FILE"]).read_text()
        if fault == "damaged":  # the first block comes from a place that the prompt never filled
            transfer["remote_block_ids"][0][0] += 100
        if fault != "dropped":
            body["kv_transfer_params"] = transfer
        answer = post(decoder + self.path, body)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(answer)


ThreadingHTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()
