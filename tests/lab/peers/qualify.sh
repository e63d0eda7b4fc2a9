#!/bin/bash
# The target's machine of ../qualify.sh. It runs what ../lib/remote_shell sends, until that makes /run/done.
source "${0%/*}/../lib/harness.sh"

# Like sshd, it answers only once nothing holds the command's output open.
serve_shell() {
  python3 -IS - "$target_guest" <<'PYTHON'
import os, socketserver, subprocess, sys

class Shell(socketserver.StreamRequestHandler):
    def handle(self):
        command = self.rfile.readline().decode()
        script = self.rfile.read(int(self.rfile.readline()))
        done = subprocess.run(["bash", "-c", command], input=script, capture_output=True)
        self.wfile.write(b"%d\0%s\0%s\0" % (done.returncode, done.stdout, done.stderr))
        if os.path.exists("/run/done"):
            self.server.shutdown()

socketserver.ThreadingTCPServer((sys.argv[1], 22), Shell).serve_forever()
PYTHON
}

machine_takes_commands() {
  modprobe -a rdma_ucm ext4
  modprobe -aq crc32_generic crc32c_generic || true
  load_rdma_driver
  modprobe brd rd_nr=2 rd_size=$((64 * 1024))
  mkdir -p "$work/store"
  mount_store
  plug_cable "$target_guest"
  serve_shell
}

in_strict_shell machine_takes_commands
