"""gRPC channels for tests that make their calls without the client package."""

import grpc


def plain_channel(address):
    """It has no TLS, and ignores any HTTP proxy in the environment."""
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


def narrow_channel(address):
    """Each stream buffers only 1 KiB, so a test that stops reading blocks the server's writes.

    By default gRPC widens the window with the bandwidth that it measures, to tens of MiB.
    """
    options = {"enable_http_proxy": 0, "http2.bdp_probe": 0, "http2.lookahead_bytes": 1024}
    return grpc.insecure_channel(address, [(f"grpc.{k}", v) for k, v in options.items()])
