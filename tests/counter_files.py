"""Writes small synthetic counter files in each profiler's format."""

import csv
import json
import sqlite3
from contextlib import closing

MI300X = {
    "gpu_model": "MI300X_A1",
    "gpu_arch": "gfx942",
    "cu_per_gpu": 304,
    "se_per_gpu": 32,
    "max_sclk": 2000,
    "max_waves_per_cu": 32,
    "total_l2_chan": 128,
    "hbm_bw": 5324.8,
    "num_xcd": 8,
}
AGENT = {
    "name": "gfx942",
    "product_name": "AMD Instinct MI300X",
    "cu_count": 304,
    "num_xcc": 8,
    "max_engine_clk_fcompute": 2000,
}
EPOCH = 1_410_078_545_959_517
NO_FLOPS = {
    f"SQ_INSTS_VALU_{name}": 0
    for name in (
        *(f"{op}_F{bits}" for op in ("ADD", "MUL", "TRANS", "FMA") for bits in (16, 32, 64)),
        *(f"MFMA_MOPS_{p}" for p in ("F16", "BF16", "F32", "F64")),
    )
}


def dispatch(kernel="gemm", ns=100_000, grid=1024, gpu=2, **counters):
    return {"kernel": kernel, "ns": ns, "grid": grid, "gpu": gpu, "counters": counters}


def _timed(dispatches, start=EPOCH):
    for number, row in enumerate(dispatches, start=1):
        yield number, row, start, start + row["ns"]
        start += row["ns"] + 1000


def write_csv(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, dict.fromkeys(name for row in rows for name in row))
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_omniperf(folder, dispatches, name="pmc_perf.csv", **sysinfo):
    rows = [
        {"Dispatch_ID": n - 1, "Kernel_Name": f"{row['kernel']} [clone .kd]", "GPU_ID": row["gpu"]}
        | {"Grid_Size": row["grid"], **row["counters"]}
        | {"Start_Timestamp": start, "End_Timestamp": end}
        for n, row, start, end in _timed(dispatches)
    ]
    write_csv(folder / name, rows)
    write_csv(folder / "sysinfo.csv", [MI300X | sysinfo])
    return folder


def _write_agents(folder, pid):
    agents = [{"Node_Id": 0, "Agent_Type": "CPU", "name": "EPYC"}]
    agents += [{"Node_Id": node, "Agent_Type": "GPU", **AGENT} for node in (2, 3)]
    write_csv(folder / f"{pid}_agent_info.csv", agents)


def write_counter_csv(folder, dispatches, pid=77):
    rows = [
        {"Dispatch_Id": n, "Agent_Id": f"Agent {row['gpu']}", "Process_Id": pid}
        | {"Grid_Size": row["grid"], "Kernel_Name": row["kernel"]}
        | {"Counter_Name": name, "Counter_Value": f"{value:.8e}"}
        | {"Start_Timestamp": start, "End_Timestamp": end}
        for n, row, start, end in _timed(dispatches)
        for name, value in row["counters"].items()
    ]
    _write_agents(folder, pid)
    return write_csv(folder / f"{pid}_counter_collection.csv", rows)


def write_trace_csv(folder, dispatches, pid=77):
    rows = [
        {"Kind": "KERNEL_DISPATCH", "Agent_Id": row["gpu"], "Queue_Id": 1, "Dispatch_Id": n}
        | {"Kernel_Name": row["kernel"], "Start_Timestamp": start, "End_Timestamp": end}
        | {"Workgroup_Size_X": 256, "Workgroup_Size_Y": 1, "Workgroup_Size_Z": 1}
        | {"Grid_Size_X": row["grid"], "Grid_Size_Y": 1, "Grid_Size_Z": 1}
        for n, row, start, end in _timed(dispatches)
    ]
    _write_agents(folder, pid)
    return write_csv(folder / f"{pid}_kernel_trace.csv", rows)


def write_json(folder, dispatches, pid=77, host="node7"):
    """Each counter is split over two instances, which the reader has to add up."""
    kernels = list(dict.fromkeys(row["kernel"] for row in dispatches))
    counters = list(dict.fromkeys(name for row in dispatches for name in row["counters"]))
    records, collections = [], []
    for n, row, start, end in _timed(dispatches):
        info = {"agent_id": {"handle": 900 + row["gpu"]}, "queue_id": {"handle": 1}}
        info |= {"kernel_id": 5 + kernels.index(row["kernel"]), "dispatch_id": n}
        info |= {"grid_size": {"x": row["grid"], "y": 1, "z": 1}}
        info |= {"workgroup_size": {"x": 256, "y": 1, "z": 1}}
        records.append({"start_timestamp": start, "end_timestamp": end, "dispatch_info": info})
        values = [
            {"counter_id": {"handle": counters.index(name)}, "value": value / 2}
            for name, value in row["counters"].items()
        ]
        if values:
            collections.append({"dispatch_data": {"dispatch_info": info}, "records": values * 2})
    results = {
        "metadata": {"node": {"hostname": host}, "pid": pid},
        "agents": [{"id": {"handle": 900 + n}, "node_id": n, "type": 2, **AGENT} for n in (2, 3)],
        "counters": [{"id": {"handle": n}, "name": name} for n, name in enumerate(counters)],
        "kernel_symbols": [
            {"kernel_id": 5 + n, "formatted_kernel_name": name} for n, name in enumerate(kernels)
        ],
        "callback_records": {"counter_collection": collections},
        "buffer_records": {"kernel_dispatch": records},
    }
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{pid}_results.json"
    path.write_text(json.dumps({"rocprofiler-sdk-tool": [results]}))
    return path


_KERNELS = """
CREATE TABLE rocpd_info_agent_u (id, absolute_index, type, name, product_name, extdata);
CREATE TABLE rocpd_kernel_dispatch_u (dispatch_id, name, agent, grid, start, "end");
CREATE TABLE rocpd_pmc_event_u (dispatch_id, counter, amount);
CREATE VIEW kernels AS SELECT 77 AS pid, dispatch_id, name, agent AS {agent}, 1 AS queue_id, start,
    "end", grid AS grid_x, 1 AS grid_y, 1 AS grid_z, 256 AS workgroup_x, 1 AS workgroup_y,
    1 AS workgroup_z FROM rocpd_kernel_dispatch_u;
"""
ROCPD_SCHEMAS = {
    "counters_collection": _KERNELS.format(agent="agent_abs_index")
    + """CREATE VIEW counters_collection AS SELECT pid, dispatch_id, name AS kernel_name, start,
    "end", agent_abs_index, grid_x AS grid_size, counter AS counter_name, sum(amount) AS value
    FROM kernels JOIN rocpd_pmc_event_u USING (dispatch_id) GROUP BY dispatch_id, counter""",
    "kernel_pmc_events": _KERNELS.format(agent="agent_absolute_index")
    + """CREATE VIEW kernel_pmc_events AS SELECT kernels.*, counter AS pmc_name,
    amount AS pmc_value FROM kernels JOIN rocpd_pmc_event_u USING (dispatch_id)""",
}


def write_rocpd(folder, dispatches, schema="counters_collection"):
    folder.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(folder / "77_results.db")) as database, database:
        database.executescript(ROCPD_SCHEMAS[schema])
        agent = (1, 2, "GPU", AGENT["name"], AGENT["product_name"], json.dumps(AGENT))
        database.execute("INSERT INTO rocpd_info_agent_u VALUES (?, ?, ?, ?, ?, ?)", agent)
        for n, row, start, end in _timed(dispatches):
            values = (n, row["kernel"], row["gpu"], row["grid"], start, end)
            database.execute("INSERT INTO rocpd_kernel_dispatch_u VALUES (?,?,?,?,?,?)", values)
            halves = [(n, name, value / 2) for name, value in row["counters"].items()]
            database.executemany("INSERT INTO rocpd_pmc_event_u VALUES (?, ?, ?)", halves * 2)
    return folder / "77_results.db"


def metrics_of(tables, kernel=""):
    """The rows of `metrics` for the one kernel whose name contains `kernel`, by metric."""
    rows = tables["metrics"]
    rows = [
        r for r in (rows if isinstance(rows, list) else rows.to_dicts()) if kernel in r["kernel"]
    ]
    assert len({(row["kernel"], row["grid"]) for row in rows}) == 1
    return {row["metric"]: row for row in rows}


def means_of(run, kernel=""):
    return {name: row["mean"] for name, row in metrics_of(run.tables, kernel).items()}


def codes(result):
    return {notice.code for notice in result.warnings}
