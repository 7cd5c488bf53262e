"""Defaults for APIs that have one path, and carry `model` and `stream` in the request body."""


class Api:
    def get_route(self, fields):
        """Returns the path for a request that has these `fields`."""
        return self.route

    def get_operation(self, path):
        """Returns "generate", "count" or "embed" for `path`, or None if it belongs to another API."""
        return {self.route: "generate", self.count_route: "count"}.get(path)

    def get_model(self, request):
        return request.body["model"]

    def is_streamed(self, request):
        return bool(request.body.get("stream"))

    def get_choice_count(self, body):
        return 1
