/* Sockets that stay with this process. A forked child closes its copies, since they would hide its
 * parent's death from the other ranks. All are non-blocking and close on exec. */
#ifndef WB_HOST_BOOTSTRAP_SOCKETS_H
#define WB_HOST_BOOTSTRAP_SOCKETS_H

/* These return -1, with errno set, on a failure. */
int wb_socket_open(int family);
int wb_socket_accept(int listener);

void wb_socket_close(int fd);

#endif
