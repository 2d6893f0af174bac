"""A gRPC proxy that loses messages on request."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto
from threading import Event

import grpc


class Fault(Enum):
    NONE = auto()
    LOSE_REQUEST = auto()
    LOSE_REPLY = auto()
    LOSE_STATUS = auto()  # As from a proxy whose server went before the trailers.
    HOLD_REPLY = auto()  # Until the client gives up.
    OVERLOAD = auto()
    CUT = auto()  # After the first of a stream of replies.
    STALL = auto()  # Likewise, until the client gives up.


class Proxy(grpc.GenericRpcHandler):
    """Applies one fault of a method's script to each call, or to each message of AppendStream.

    A function in a script runs before its call is forwarded.
    """

    def __init__(self, upstream):
        self.calls = []  # The method and the `rondo-session` of each.
        self.holding = Event()
        self._scripts = {}
        self._upstream = grpc.insecure_channel(upstream, [("grpc.enable_http_proxy", 0)])
        self._server = grpc.server(ThreadPoolExecutor(8), [self])
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def close(self):
        self._server.stop(None).wait()
        self._upstream.close()

    def script(self, method, *faults):
        self._scripts[method] = deque(faults)

    def count(self, method):
        return sum(name == method for name, _ in self.calls)

    def service(self, handler_call_details):
        path = handler_call_details.method
        method = path.rpartition("/")[2]
        metadata = dict(handler_call_details.invocation_metadata)
        self.calls.append((method, metadata.get("rondo-session")))

        def relay(requests, context):
            exchanges = ([r] for r in requests) if method == "AppendStream" else [list(requests)]
            for exchange in exchanges:
                script = self._scripts.get(method)
                yield from self._forward(path, exchange, context, script and script.popleft())

        return grpc.stream_stream_rpc_method_handler(relay)

    def _forward(self, path, requests, context, fault):
        if callable(fault):
            fault()
        if fault is Fault.LOSE_REQUEST:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the request was lost")
        if fault is Fault.OVERLOAD:
            context.set_trailing_metadata([("rondo-reason", "REASON_OVERLOADED")])
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the queue is full")
        replies = self._upstream.stream_stream(path)(iter(requests))
        try:
            if fault in (Fault.CUT, Fault.STALL):
                yield next(replies)
            elif fault in (Fault.LOSE_REPLY, Fault.LOSE_STATUS, Fault.HOLD_REPLY):
                list(replies)
            else:
                yield from replies
                return
        except grpc.RpcError as refusal:
            context.set_trailing_metadata(refusal.trailing_metadata())
            context.abort(refusal.code(), refusal.details())
        finally:
            replies.cancel()
        if fault in (Fault.HOLD_REPLY, Fault.STALL):
            ended = Event()
            self.holding.set()
            if context.add_callback(ended.set):
                ended.wait()
        if fault is Fault.LOSE_STATUS:
            context.abort(grpc.StatusCode.UNKNOWN, "stream removed")
        context.abort(grpc.StatusCode.UNAVAILABLE, "the reply was lost")
