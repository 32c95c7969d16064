"""A TCP proxy that adds to every round trip: delay.py SECONDS FIRST_PORT ADDRESS...

It listens on loopback, one port for each address's sshd, and prints a line once it does.
"""

import asyncio
import contextlib
import functools
import sys


async def forward(reader, writer, delay):
    loop, waiting = asyncio.get_running_loop(), asyncio.Queue()

    async def deliver():
        with contextlib.closing(writer):
            while (piece := await waiting.get())[1]:
                await asyncio.sleep(piece[0] - loop.time())
                writer.write(piece[1])

    delivering = asyncio.create_task(deliver())
    with contextlib.suppress(OSError):
        while data := await reader.read(1 << 16):
            waiting.put_nowait((loop.time() + delay, data))
    waiting.put_nowait((0, b""))
    await delivering


async def serve(address, round_trip, reader, writer):
    await asyncio.sleep(round_trip)  # TCP's own handshake.
    far_reader, far_writer = await asyncio.open_connection(address, 22)
    await asyncio.gather(
        forward(reader, far_writer, round_trip / 2), forward(far_reader, writer, round_trip / 2)
    )


async def main(round_trip, first_port, *addresses):
    for port, address in enumerate(addresses, int(first_port)):
        await asyncio.start_server(functools.partial(serve, address, float(round_trip)), "127.0.0.1", port)
    print("listening", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
