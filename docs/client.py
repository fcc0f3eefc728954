"""Traces a process on a remote host for a second: python client.py HOST:PORT TLS_DIR PID"""

import sys
import time
from pathlib import Path

import grpc
from rocprofsys.v1 import service_pb2 as api
from rocprofsys.v1.service_pb2_grpc import TracerStub


def main(address: str, tls_dir: Path, pid: int) -> None:
    ca, key, cert = ((tls_dir / name).read_bytes() for name in ("ca.pem", "key.pem", "cert.pem"))
    with grpc.secure_channel(address, grpc.ssl_channel_credentials(ca, key, cert)) as channel:
        tracer = TracerStub(channel)
        started = tracer.Start(api.StartRequest(target=api.Target(pid=pid)), timeout=30)
        time.sleep(1)
        report = tracer.Stop(api.SessionId(session=started.session), timeout=30)
    for finding in report.findings:
        print(finding.kind, finding.text)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
