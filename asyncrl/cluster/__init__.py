"""Both ends of a cluster: the head, which has a job, and the guests that join it from other hosts.

A *job* is a training run or a pool. A *session* is one connection of one guest, from its hello to
its goodbye. An *allocation* is the env indices and worker numbers that the head gives a guest.

Both ends:

- `protocol`: the messages of a session.
- `proxy`: makes a service or a role on another host look like a local one.
- `code`: pickles what a guest can't import, if it allows that.

The head:

- `endpoint`: the listening socket, the token and the certificate.
- `head`: the role that runs a session for each guest, and ends them all when the job ends.
- `admission`: how a guest is admitted or refused, and what it may then call.
- `validation`: the checks on what an admitted guest sends.
- `training_job` and `pool`: the two jobs.
- `ray`: starts guests on a Ray cluster.
- `ray_actors`: connects to Ray and calls its actors, for that and for sweeps.

A guest:

- `guest`: `join`, its arguments, and the guest's side of a session.
- `guest_spec`: resolves the head's description of the job into a spec for this host.
- `guest_system`: the actors that run on the guest.
"""
