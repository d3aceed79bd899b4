/* The RDMA port that a rank uses. */
#ifndef WB_HOST_RDMA_PORT_CHOICE_H
#define WB_HOST_RDMA_PORT_CHOICE_H

#include "job/job.h"
#include "rdma/port_list.h"

/* An active port that the settings allow, near the rank's GPU. Without `mlx5_only`, any maker's
 * adapter will do. */
wb_status wb_port_choose(const wb_job *job, bool mlx5_only, wb_port *port);

/* Adds a second port to ports[0] if the rank should use two, and returns how many there are. They
 * come in the list's order, so that ranks pair the ports of one network. */
int wb_port_choose_second(const wb_job *job, bool mlx5_only, wb_port ports[WBI_MAX_ADAPTERS]);

/* The port of `list` that WB_ADAPTERS gives the GPU beside `first`, or NULL. It changes verdicts.
 */
const wb_listed_port *wb_second_port_for(wb_port_list *list, const wb_settings *settings,
                                         bool mlx5_only, const char *pci, int local_rank,
                                         const wb_listed_port *first);

/* The port of `list` for the GPU at `pci`. `local_rank` decides where sysfs shows no such GPU, as
 * for a CPU rank's "". */
wb_status wb_port_for(const wb_port_list *list, bool mlx5_only, const char *pci, int local_rank,
                      const wb_listed_port **port);

/* Adds to ports[0], which wb_port_for chose, the GPU's share of the ports that are just as near, up
 * to `most` in all. It rules out in `list` the ports that it deals, to whichever GPU. */
wb_status wb_ports_beside(wb_port_list *list, const char *pci, int local_rank, int most,
                          const wb_listed_port **ports, int *count);

/* Whether a job would choose among ConnectX ports for the mlx5 engine, or among all for verbs. */
bool wb_expects_mlx5(const wb_settings *settings, const wb_port_list *list);

/* "mlx5_0 port 1 (RoCE, GID 3, MTU 4096)". Returns `text`. */
#define WB_PORT_TEXT_BYTES 128
const char *wb_port_text(const wb_port *port, char text[WB_PORT_TEXT_BYTES]);

#endif
