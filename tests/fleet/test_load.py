"""200 sessions append without pause, through HAProxy, while the fleet changes under them."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from processes import wait_for
from replicas import tokens

from rondo import Step, errors

SESSIONS = 200
GROUP = 10


class Track:
    """Tracks one session: the outputs that it has returned, and whether a crash affected it."""

    def __init__(self, client, number, pool):
        self.client, self.number, self._pool = client, number, pool
        self.session = client.open("op", f"session-{number}")
        self.outputs = {}  # By the position before them.
        self.steps = 0
        self.saved_position = None
        self.outcome = "intact"

    def inputs(self, position):
        return self._pool[(self.number + position * (self.number + 1)) % len(self._pool)]

    def step(self, ahead=0):
        return Step(self.session, self.inputs(self.session.position + ahead))

    def record(self, result):
        if isinstance(result.error, errors.SessionLostError):
            assert self.saved_position is None
            self.outcome = "lost"
        elif isinstance(result.error, errors.RolledBackError):
            # A session that has moved was saved then, whether or not its client asked.
            assert result.error.position >= (self.saved_position or 0)
            self.outcome = "rolled back"
            self.session = self.client.resume("op", self.session.id)
        else:
            output = result.outputs["output"].tobytes()
            assert self.outputs.setdefault(result.position - 1, output) == output
            self.steps += 1


def one_by_one(client, tracks, _):
    for track in tracks:
        track.record(*client.append_all([track.step()]))


def in_one_message(client, tracks, _):
    """Rotates the first session, by which the proxy routes, so that the group keeps moving."""
    first = tracks[0].steps % len(tracks)
    tracks = tracks[first:] + tracks[:first]
    for track, result in zip(tracks, client.append_all(t.step() for t in tracks), strict=True):
        track.record(result)


def on_a_stream(_, tracks, pipeline):
    for ahead in range(2):
        pipeline.send(track.step(ahead) for track in tracks)
    for track, *results in zip(tracks, pipeline.receive(), pipeline.receive(), strict=True):
        for result in results:
            track.record(result)
            if result.error:
                break


class Load:
    def __init__(self, client):
        model = client.info().model("op")
        self._pool = [tokens(model, seed) for seed in range(251)]
        self.tracks = [Track(client, number, self._pool) for number in range(SESSIONS)]
        self.closed = []
        self._client = client
        self._stop = threading.Event()

    def reopen(self, number):
        self.closed.append(self.tracks[number])
        self.tracks[number].session.close()
        self.tracks[number] = Track(self._client, number, self._pool)
        return self.tracks[number]

    @contextmanager
    def running(self):
        drivers = [in_one_message, on_a_stream, on_a_stream]
        drivers += [one_by_one] * (SESSIONS // GROUP - len(drivers))
        self._stop.clear()
        with ThreadPoolExecutor(len(drivers)) as threads:
            self._workers = [
                threads.submit(self._work, driver, self.tracks[GROUP * i : GROUP * (i + 1)])
                for i, driver in enumerate(drivers)
            ]
            try:
                yield
            finally:
                self._stop.set()
        for worker in self._workers:
            worker.result()

    def _work(self, driver, tracks):
        with self._client.pipeline() as pipeline:
            while not self._stop.is_set() and (live := [t for t in tracks if t.outcome != "lost"]):
                driver(self._client, live, pipeline)

    def await_progress(self):
        """Until every session that is left has taken two more steps."""
        goals = [(track, track.steps + 2) for track in self.tracks]

        def progressed():
            for worker in filter(lambda worker: worker.done(), self._workers):
                worker.result()
            return all(t.outcome == "lost" or t.steps >= goal for t, goal in goals)

        wait_for(progressed)


def assert_same_as_one_server(fleet, tracks):
    alone = fleet.client(fleet.launch_alone(state_dir=None).ready())
    left = [(track, alone.open("op"), max(track.outputs)) for track in tracks]
    position = 0
    while left := [(track, twin, last) for track, twin, last in left if last >= position]:
        results = alone.append_all(Step(twin, track.inputs(position)) for track, twin, _ in left)
        for (track, _, _), result in zip(left, results, strict=True):
            # An output may be missing only after a rollback, if its step was saved but its reply
            # was lost in the crash.
            if position in track.outputs or track.outcome != "rolled back":
                assert track.outputs[position] == result.outputs["output"].tobytes()
        position += 1


def test_a_fleet_changes_and_then_fails_under_load(fleet):
    fleet.start_proxy(replicas=4)
    replicas = [fleet.add(backend) for backend in range(2)]
    load = Load(fleet.client(fleet))

    with load.running():
        load.await_progress()
        replicas += [fleet.add(backend) for backend in (2, 3)]
        load.await_progress()
        assert all(replica.claims("handover") > 20 for replica in replicas[2:])
        for backend in range(4):
            replicas[backend].stop()
            replicas[backend] = fleet.add(backend)
            load.await_progress()
        for _ in range(2):
            replicas.pop().stop()
            load.await_progress()
    assert {track.outcome for track in load.tracks} == {"intact"}
    assert sum(replica.metric('rondo_sessions{model="op"}') for replica in replicas) == SESSIONS

    # Every session has moved, and so has been saved. These new ones have not.
    replicas.append(fleet.add(2))
    for number in range(SESSIONS - 60, SESSIONS):
        track = load.reopen(number)
        if number % 2:
            track.record(*track.client.append_all([track.step()]))
            track.session.save()
            track.saved_position = 1

    killed, paused, survivor = replicas
    with load.running():
        load.await_progress()
        on_killed = {session.id for session in fleet.client(killed).sessions()}
        killed.kill()
        paused.pause()
        fleet.valkey.kill()
        fleet.start_valkey()
        survivor.await_log("no session can open until replica")
        fleet.await_route(1, up=False)
        wait_for(lambda: survivor.claims("unavailable") > 0)
        paused.resume()
        load.await_progress()

    outcomes = Counter(track.outcome for track in load.tracks)
    assert set(outcomes) == {"intact", "rolled back", "lost"}
    # The first three groups share messages, so they may have moved since that list was made.
    for track in load.tracks[3 * GROUP :]:
        assert (track.outcome != "intact") == (track.session.id in on_killed)
    counted = sum(r.metric("rondo_fleet_lost_sessions_total") for r in (paused, survivor))
    assert counted == outcomes["lost"]
    assert_same_as_one_server(fleet, load.tracks + load.closed)
