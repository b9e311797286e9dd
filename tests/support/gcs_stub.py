"""A stub of Cloud Storage's JSON API for a caller with `roles/storage.objectAdmin` on one bucket."""

import base64
import contextlib
import datetime
import hashlib
import json
import threading
import time

from flask import Flask, abort, request
from werkzeug.serving import make_server


class Bucket:
    """The stub's state. `objects` maps names to contents."""

    def __init__(self, name):
        self.name = name
        self.url = None
        self.objects = {}
        self.written_names = []
        self.request_count = 0

    def wait_for_requests(self, count, timeout=60):
        target_count = self.request_count + count
        deadline = time.monotonic() + timeout
        while self.request_count < target_count:
            assert time.monotonic() < deadline, f"timed out after {timeout} s"
            time.sleep(0.01)

    def describe_object(self, name):
        content = self.objects.get(name)
        if content is None:
            abort(404)
        timestamp = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.000Z")
        return {
            "kind": "storage#object",
            "bucket": self.name,
            "name": name,
            "size": str(len(content)),
            "md5Hash": base64.b64encode(hashlib.md5(content).digest()).decode(),
            "timeCreated": timestamp,
            "updated": timestamp,
        }

    def list_objects(self):
        prefix = request.args.get("prefix", "")
        names = [name for name in sorted(self.objects) if name.startswith(prefix)]
        nested_names = [
            name for name in names if request.args.get("delimiter") and "/" in name[len(prefix) :]
        ]
        return {
            "kind": "storage#objects",
            "items": [self.describe_object(name) for name in names if name not in nested_names],
            "prefixes": sorted({name[: name.index("/", len(prefix)) + 1] for name in nested_names}),
        }

    def download_object(self, name):
        self.describe_object(name)
        start, stop = request.range.ranges[0] if request.range else (0, None)
        return self.objects[name][start:stop]

    def delete_object(self, name):
        self.describe_object(name)
        del self.objects[name]
        return "", 204

    def upload_object(self):
        """Store a multipart upload, or start a resumable one."""
        if request.args["uploadType"] == "resumable":
            name = request.get_json(force=True)["name"]
            return "", {"Location": f"{self.url}/session/{name}?{request.query_string.decode()}"}
        separator = f"--{request.mimetype_params['boundary']}".encode()
        metadata, content = (part.partition(b"\n\n")[2] for part in request.data.split(separator)[1:3])
        return self.store_object(json.loads(metadata)["name"], content.removesuffix(b"\n"))

    def finish_upload(self, name):
        return self.store_object(name, request.get_data())

    def store_object(self, name, content):
        if request.args.get("ifGenerationMatch") == "0" and name in self.objects:
            abort(412)
        self.objects[name] = content
        self.written_names.append(name)
        return self.describe_object(name)

    def count_request(self):
        self.request_count += 1


def deny_bucket_access():
    return {"error": {"code": 403, "message": "Permission 'storage.buckets.get' denied"}}, 403


@contextlib.contextmanager
def serve_bucket(name):
    bucket = Bucket(name)
    app = Flask(__name__)
    app.url_map.strict_slashes = False
    app.before_request(bucket.count_request)
    objects_path = f"/storage/v1/b/{name}/o"
    app.get(f"/storage/v1/b/{name}")(deny_bucket_access)
    app.post("/storage/v1/b")(deny_bucket_access)
    app.get(objects_path)(bucket.list_objects)
    app.get(f"{objects_path}/<path:name>")(bucket.describe_object)
    app.delete(f"{objects_path}/<path:name>")(bucket.delete_object)
    app.get(f"/download{objects_path}/<path:name>")(bucket.download_object)
    app.post(f"/upload{objects_path}")(bucket.upload_object)
    app.route("/session/<path:name>", methods=["POST", "PUT"])(bucket.finish_upload)
    server = make_server("127.0.0.1", 0, app)
    bucket.url = f"http://127.0.0.1:{server.port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield bucket
    finally:
        server.shutdown()
