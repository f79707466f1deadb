# The form of the Secret that the head and the workers read. The head refuses this placeholder as
# too short. Rather than apply this file, make the Secret with a token of your own:
#
#     openssl rand -hex 32 | kubectl create secret generic asyncrl --from-file=token=/dev/stdin
apiVersion: v1
kind: Secret
metadata:
  name: asyncrl
type: Opaque
stringData:
  token: replace-me
