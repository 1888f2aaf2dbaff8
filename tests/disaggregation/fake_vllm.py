"""Stands in for `vllm serve` behind the relay. It keeps each request, and GET /seen returns them."""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

OPTIONS = dict(zip(sys.argv, sys.argv[1:], strict=False))
TRANSFER = json.loads(OPTIONS["--kv-transfer-config"])
SEEN = []


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *words):
        pass

    def answer(self, text, status=200, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        if self.path == "/metrics":
            names = ("prefix_cache_hits", "generation_tokens")
            value = TRANSFER["kv_role"] == "kv_producer"
            self.answer(
                "".join(f'vllm:{name}_total{{engine="0"}} {value:d}\n' for name in names), kind="text/plain"
            )
        else:
            self.answer(json.dumps(SEEN))
        if self.path == "/seen":
            SEEN.clear()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
        rank, request_id = self.headers["X-data-parallel-rank"], self.headers["X-Request-Id"]
        SEEN.append({"path": self.path, "rank": rank, "id": request_id, **body})
        prompt, role = body.get("prompt"), TRANSFER["kv_role"]
        if prompt == f"crash {role}":
            print("Traceback (most recent call last):\nRuntimeError: the cache is torn", flush=True)
            os._exit(1)
        if prompt == f"refuse {role}":
            return self.answer('{"error": "too long"}', 400)
        choice = {"index": 0, "text": f"{prompt}!"}
        if prompt == "preempt":
            choice["stop_reason"] = "recomputed"
        usage = {"prompt_tokens": 2, "completion_tokens": 1, "total_tokens": 3}
        if body.get("stream"):
            events = [
                {"id": request_id, "choices": [choice]},
                {"id": request_id, "choices": [], "usage": usage},
            ]
            lines = [*(json.dumps(event, separators=",:") for event in events), "[DONE]"]
            return self.answer("".join(f"data: {line}\n\n" for line in lines), kind="text/event-stream")
        reply = {"choices": [choice], "usage": usage}
        if prompt != "keep nothing":
            reply["kv_transfer_params"] = {"from": TRANSFER["engine_id"], "of": prompt}
        return self.answer(json.dumps(reply, separators=",:"))


ThreadingHTTPServer((OPTIONS["--host"], int(OPTIONS["--port"])), Handler).serve_forever()
