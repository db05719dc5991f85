"""Runs the real parsers of many models in one sandbox process, because importing SGLang takes seconds."""

import contextlib
from types import SimpleNamespace

from megarl.sandbox import wire
from megarl.sandbox.pool import ProcessPool


class ManyParserHosts:
    def __init__(self):
        from megarl.rollout.parser.parser_host import ParserHost

        self._new_host = ParserHost

    def serve(self, channel):
        stream, hosts = channel.makefile("rb"), {}
        while True:
            arguments, request = wire.read(stream)
            if repr(arguments) not in hosts:
                hosts[repr(arguments)] = self._new_host(*arguments)
            channel.sendall(wire.encode(hosts[repr(arguments)].parse(*request)))


class SharedParserPool:
    """Its `borrow` takes the place of `ProcessPool` in `turn_parser`."""

    def __init__(self):
        self.pool = ProcessPool("parsers", f"{__name__}:ManyParserHosts", (), 1)

    def borrow(self, key, program, arguments, limit):
        @contextlib.asynccontextmanager
        async def acquire():
            async with self.pool.acquire() as process:
                # The first reply also builds the host, which a turn's time limit does not allow for.
                yield SimpleNamespace(
                    send=lambda request: process.send((arguments, request)),
                    reply=lambda timeout: process.reply(120),
                )
                process.reusable = True

        async def close():
            pass

        return SimpleNamespace(acquire=acquire, started=self.pool.started, close=close)
