# Grants the transport `direct` to the workers of docker-compose.yml. Read docs/security.md first.
#
#   docker compose -f docker-compose.yml -f worker/compose.direct.yml up -d
services:
  worker:
    environment:
      LONGSHORE_ALLOW_DIRECT: "true"
    # To see the containers' processes.
    pid: host
    # For an engine with userns-remap, also add SETUID and SETGID, and `userns_mode: host`.
    cap_add: [CHOWN, FOWNER, SYS_PTRACE]
    # The default profile keeps a container from looking at the engine's own processes.
    security_opt: [apparmor=unconfined]
