"""Sum one vector per rank around a ring of TCP connections, with the standard library alone.

Each rank listens on its own entry of PADDLE_TRAINER_ENDPOINTS and connects to the next one.
"""

import os
import random
import socket
import struct
import sys
import time

TIMEOUT_S = 60
CHUNK_LENGTH = 4
CHUNK = struct.Struct(f"!{CHUNK_LENGTH}q")


def address(endpoint):
    host, port = endpoint.rsplit(":", 1)
    return host, int(port)


def connect(endpoint):
    deadline = time.monotonic() + TIMEOUT_S
    while True:
        try:
            return socket.create_connection(address(endpoint), TIMEOUT_S)
        except ConnectionRefusedError:  # The neighbour may not be listening yet.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def vector_of(rank, world_size):
    numbers = random.Random(rank)
    return [[numbers.randrange(1000) for _ in range(CHUNK_LENGTH)] for _ in range(world_size)]


def allreduce(chunks, rank, to_next, from_previous):
    world_size = len(chunks)

    def pass_on(index):
        to_next.sendall(CHUNK.pack(*chunks[index % world_size]))
        data = from_previous.read(CHUNK.size)
        if len(data) < CHUNK.size:
            raise ConnectionError("the previous rank left the ring")
        return (index - 1) % world_size, list(CHUNK.unpack(data))

    # In the first lap each chunk collects every rank's share; the second hands the sums round.
    for step in range(world_size - 1):
        index, received = pass_on(rank - step)
        chunks[index] = [received[i] + chunks[index][i] for i in range(CHUNK_LENGTH)]
    for step in range(world_size - 1):
        index, received = pass_on(rank + 1 - step)
        chunks[index] = received


def main():
    if "PADDLE_TRAINER_ENDPOINTS" not in os.environ:
        sys.exit("PADDLE_TRAINER_ENDPOINTS is not set: start this script with a launcher")
    endpoints = os.environ["PADDLE_TRAINER_ENDPOINTS"].split(",")
    rank, world_size = int(os.environ["PADDLE_TRAINER_ID"]), len(endpoints)
    own_endpoint, next_endpoint = endpoints[rank], endpoints[(rank + 1) % world_size]
    me = f"rank {rank} of {world_size}"
    chunks = vector_of(rank, world_size)

    try:
        with socket.socket() as listener:
            listener.settimeout(TIMEOUT_S)
            listener.bind(address(own_endpoint))
            listener.listen()
            print(f"hello from {socket.gethostname()}: listening on {own_endpoint}, next is {next_endpoint}")
            with connect(next_endpoint) as to_next, listener.accept()[0] as previous:
                previous.settimeout(TIMEOUT_S)
                # Close by reset: no TIME_WAIT is left to fail the next job's bind on this port.
                previous.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                print(f"the ring is joined; my numbers add up to {sum(map(sum, chunks))}")
                with previous.makefile("rb") as from_previous:
                    allreduce(chunks, rank, to_next, from_previous)
    except OSError as error:
        sys.exit(f"{me}: FAILED on {own_endpoint}, with {next_endpoint} next: {error}")

    vectors = [vector_of(other, world_size) for other in range(world_size)]
    expected = [
        [sum(vector[index][i] for vector in vectors) for i in range(CHUNK_LENGTH)]
        for index in range(world_size)
    ]
    if chunks != expected:
        sys.exit(f"{me}: WRONG: got {chunks}, expected {expected}")
    print(f"{me}: ok, everyone's numbers add up to {sum(map(sum, chunks))}")


if __name__ == "__main__":
    main()
