"""A gRPC server that plays a two-joint robot arm, and its client. It knows nothing of Keras.

Messages are raw float64 arrays, so no generated code is needed.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

REACH = 1.0


def position(angles):
    """The tip of an arm that turns about the vertical, with an elbow halfway along."""
    turn, bend = angles
    out = REACH / 2 * (1 + np.cos(bend))
    return np.array([out * np.cos(turn), out * np.sin(turn), REACH / 2 * np.sin(bend)])


def serve(port):
    handler = grpc.unary_unary_rpc_method_handler(
        lambda angles, _: position(angles), np.frombuffer, np.ndarray.tobytes
    )
    service = grpc.method_handlers_generic_handler("Arm", {"Position": handler})
    server = grpc.server(ThreadPoolExecutor(4), handlers=[service])
    port = server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    print(port, flush=True)
    sys.stdin.read()  # Returns when the parent goes away.


class Simulator:
    """Runs the server in a process of its own, on loopback."""

    def __init__(self):
        self.port = 0

    def start(self):
        command = [sys.executable, __file__, str(self.port)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.port = int(self.process.stdout.readline())
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        channel = grpc.insecure_channel(f"127.0.0.1:{self.port}", options)
        self._call = channel.unary_unary("/Arm/Position", np.ndarray.tobytes, np.frombuffer)
        return self

    def stop(self, *_):
        self.process.kill()
        self.process.communicate()

    def position(self, angles):
        return self._call(np.asarray(angles, "float64"), timeout=10)

    __enter__, __exit__ = start, stop


if __name__ == "__main__":
    serve(int(sys.argv[1]))
