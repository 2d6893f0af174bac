"""Proxies that lose messages on request."""

import socket
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from enum import Enum, auto
from threading import Event, Thread

import grpc
from channels import plain_channel


class Fault(Enum):
    NONE = auto()
    LOSE_REQUEST = auto()
    LOSE_REPLY = auto()
    LOSE_STATUS = auto()  # As from a proxy whose server died before it sent the trailers.
    HOLD_REPLY = auto()  # Until the client gives up.
    EXPIRE = auto()  # The call ends as it would if its deadline passed before the reply.
    OVERLOAD = auto()
    SHUTTING_DOWN = auto()
    CUT = auto()  # After the first of a stream of replies.
    STALL = auto()  # Likewise, until the client gives up.
    EXPIRE_MIDWAY = auto()  # Likewise, as at the call's deadline.


class Proxy(grpc.GenericRpcHandler):
    """Applies one fault of a method's script to each call, or to each message of AppendStream.

    A function in a script runs before its call is forwarded.
    """

    def __init__(self, upstream):
        self.calls = []  # The method and the `rondo-session` of each.
        self.requests = defaultdict(list)  # By method, as bytes.
        self.timeouts = defaultdict(list)  # By method, the seconds that each call had left.
        self.on_request = lambda: None  # Called for each message, before the next is read.
        self.holding = Event()  # Set when HOLD_REPLY or STALL starts to withhold a reply.
        self._scripts = {}
        self._upstream = plain_channel(upstream)
        # Without probes its receive window stays small, so that a slow reader slows the client.
        self._server = grpc.server(
            ThreadPoolExecutor(8), [self], options=[("grpc.http2.bdp_probe", 0)]
        )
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
            self.timeouts[method].append(context.time_remaining())
            requests = self._announced(requests)
            exchanges = ([r] for r in requests) if method == "AppendStream" else [list(requests)]
            for exchange in exchanges:
                self.requests[method] += exchange
                script = self._scripts.get(method)
                yield from self._forward(path, exchange, context, script and script.popleft())

        return grpc.stream_stream_rpc_method_handler(relay)

    def _announced(self, requests):
        for request in requests:
            self.on_request()
            yield request

    def _forward(self, path, requests, context, fault):
        if callable(fault):
            fault()
        if fault is Fault.LOSE_REQUEST:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the request was lost")
        if fault is Fault.OVERLOAD:
            context.set_trailing_metadata([("rondo-reason", "REASON_OVERLOADED")])
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the queue is full")
        if fault is Fault.SHUTTING_DOWN:
            context.set_trailing_metadata([("rondo-reason", "REASON_SHUTTING_DOWN")])
            context.abort(grpc.StatusCode.UNAVAILABLE, "the server is shutting down")
        replies = self._upstream.stream_stream(path)(iter(requests))
        try:
            if fault in (Fault.CUT, Fault.STALL, Fault.EXPIRE_MIDWAY):
                first = next(replies)
                next(replies, None)  # With this one held back, the server is ahead of the client.
                yield first
            elif fault in (Fault.LOSE_REPLY, Fault.LOSE_STATUS, Fault.HOLD_REPLY, Fault.EXPIRE):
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
        if fault in (Fault.EXPIRE, Fault.EXPIRE_MIDWAY):
            context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "the deadline passed")
        if fault is Fault.LOSE_STATUS:
            context.abort(grpc.StatusCode.UNKNOWN, "stream removed")
        context.abort(grpc.StatusCode.UNAVAILABLE, "the reply was lost")


class TcpProxy:
    """After `silence`, the connections made so far drop every byte, and are not reset."""

    def __init__(self, upstream):
        host, port = upstream.split(":")
        self._upstream = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets, self._silent = [], []
        Thread(target=self._accept, daemon=True).start()

    def silence(self):
        self._silent = list(self._sockets)

    def close(self):
        for end in (self._listener, *self._sockets):
            with end, suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(self._upstream)
                self._sockets += ends
                for pair in (ends, ends[::-1]):
                    Thread(target=self._relay, args=pair, daemon=True).start()

    def _relay(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if source not in self._silent:
                    sink.sendall(data)
