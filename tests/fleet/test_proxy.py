"""What HAProxy passes on to clients."""

import grpc
import pytest
from channels import plain_channel
from replicas import tokens
from servers import write_identities

import rondo
from rondo import errors


def test_a_stream_that_is_refused_early_keeps_its_cause(fleet):
    token = "a" * 16
    file = write_identities(fleet.folder, [{"name": "ada", "tokens": [token]}])
    fleet.start_proxy(1)
    fleet.add(0, identities=file)
    client = fleet.client(fleet, token)

    with pytest.raises(errors.BadSnapshotError):
        client.import_snapshot("op", rondo.Snapshot(0, b"\xff" * (20 << 20)))

    session = client.open("op")
    with fleet.client(fleet).pipeline() as pipeline:
        pipeline.send([rondo.Step(session, tokens(session.model, 0))])
        assert isinstance(pipeline.receive()[0].error, errors.UnauthenticatedError)

    with plain_channel(fleet.address) as channel:
        append = channel.stream_stream("/rondo.v1.RondoService/AppendStream")
        for metadata, code in (
            ((), grpc.StatusCode.UNAUTHENTICATED),
            ((("authorization", f"Bearer {token}"),), grpc.StatusCode.INVALID_ARGUMENT),
        ):
            with pytest.raises(grpc.RpcError) as refusal:
                next(append(iter([b"\xff" * (1 << 20)] * 3), metadata=metadata))
            assert refusal.value.code() == code
