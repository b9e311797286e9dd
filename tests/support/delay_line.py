"""A TUN device that returns each packet to the kernel after a delay, since not every kernel has netem.

Usage: delay_line.py DEVICE_NAME SECONDS

It prints a line once the device exists. When standard input closes, it delivers the queued packets and exits.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

_TUNSETIFF = 0x400454CA
_IFF_TUN = 0x0001
_MAX_PACKET_BYTES = 2**16


def delay_packets(device_name, delay_seconds):
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", device_name.encode(), _IFF_TUN))
    print("ready", flush=True)
    queue = deque()  # pairs of a due time and a packet
    inputs = [device, sys.stdin]
    while inputs or queue:
        timeout = max(queue[0][0] - time.monotonic(), 0) if queue else None
        readable, _, _ = select.select(inputs, [], [], timeout)
        if device in readable:
            queue.append((time.monotonic() + delay_seconds, os.read(device, _MAX_PACKET_BYTES)))
        elif sys.stdin in readable:
            inputs = []
        while queue and queue[0][0] <= time.monotonic():
            os.write(device, queue.popleft()[1])


if __name__ == "__main__":
    delay_packets(sys.argv[1], float(sys.argv[2]))
