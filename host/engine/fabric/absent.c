/* Built in place of this folder's other files where libfabric's headers are missing. */
#include "base/error.h"
#include "engine/engine.h"

static wb_status start(wb_job *job, bool cpu_doorbells, wb_engine **engine)
{
    (void)cpu_doorbells, (void)engine;
    return wb_job_agree(job, "fabric engine",
                        wb_fail(WB_ERR_UNSUPPORTED,
                                "this libwarpbell was built without libfabric's headers: install "
                                "them (libfabric-dev) and build again"),
                        NULL, NULL, 0);
}

const wb_engine_ops wb_fabric_engine = {.kind = WB_ENGINE_FABRIC, .start = start};
