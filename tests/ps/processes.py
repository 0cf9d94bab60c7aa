"""Watching the processes that a test has started."""

from contextlib import suppress

import psutil


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def listeners(processes):
    sockets = [each for process in processes for each in process.net_connections()]
    listening = [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]
    return {(ip.removeprefix("::ffff:"), port) for ip, port in listening}


def listening_addresses(processes):
    return {ip for ip, _ in listeners(processes)}
