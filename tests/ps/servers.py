"""Shard servers on threads of this process, behind real Flight sockets. They start at once."""

from contextlib import ExitStack, closing, contextmanager

from monolith_torch.ps.calls import Caller, Responder
from monolith_torch.ps.client import ShardedStore
from monolith_torch.ps.server import shard_methods
from monolith_torch.ps.transport.flight import Credentials, FlightListener, FlightTransport
from monolith_torch.table.change import Shard
from monolith_torch.table.local_store import LocalStore

OPEN = Credentials()


@contextmanager
def listening(*methods, credentials=OPEN):
    """The addresses of a server for each mapping of methods."""
    with ExitStack() as stack:
        listeners = [
            stack.enter_context(FlightListener(Responder(own), "127.0.0.1:0", credentials)) for own in methods
        ]
        yield [f"127.0.0.1:{listener.port}" for listener in listeners]


@contextmanager
def calling(addresses, credentials=OPEN):
    with closing(FlightTransport(addresses, credentials, timeout=60)) as transport:
        yield Caller(transport, len(addresses))


def new_shards(count):
    return [LocalStore(shard=Shard(index, count)) for index in range(count)]


@contextmanager
def sharded(shards, **options):
    """A client of these stores, or of so many new ones."""
    shards = new_shards(shards) if isinstance(shards, int) else shards
    with listening(*map(shard_methods, shards)) as addresses, calling(addresses) as caller:
        yield ShardedStore(caller, **options)
