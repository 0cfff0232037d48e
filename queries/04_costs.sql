-- A model's costs in groups. `_by` is op, family, dtype or module.
-- @column node_count: Its nodes.
-- @column params: Their parameters.
-- @column macs: Their MACs; NULL if any are unknown.
-- @column flops: Their FLOPs; NULL if any are unknown.
-- @column memory_bytes: Their traffic; NULL if any is unknown.
-- @column flops_share: Their share of the model's FLOPs.
-- @column known_flops: The FLOPs that are known: a lower bound.
CREATE OR REPLACE MACRO _breakdown(_model, _by, _levels) AS TABLE
WITH
  _asked AS MATERIALIZED (SELECT _levels AS levels),
  _groups AS MATERIALIZED (
    SELECT CASE _by WHEN 'op' THEN op WHEN 'family' THEN family WHEN 'dtype' THEN dtype
                    ELSE coalesce(array_to_string(string_split(module, '.')[:levels], '.'), '') END AS _key,
           count(*) AS node_count, exact_sum(params) AS params, exact_sum(macs) AS macs, exact_sum(flops) AS flops,
           exact_sum(memory_bytes) AS memory_bytes, coalesce(sum(flops), 0) AS known_flops
    FROM _nodes_of(_model), _asked GROUP BY _key)
SELECT _key, node_count, params, macs, flops, memory_bytes,
       flops / (SELECT nullif(exact_sum(flops), 0) FROM _groups) AS flops_share, known_flops
FROM _groups;

-- A model's costs for each operator.
-- @arg model: The model's name.
-- @column op: The operator.
-- @columns _breakdown
-- @example FROM cost_by_op('bert_base') LIMIT 5
CREATE OR REPLACE MACRO cost_by_op(model) AS TABLE
SELECT _key AS op, * EXCLUDE (_key) FROM _breakdown(model, 'op', 0)
ORDER BY known_flops DESC, memory_bytes DESC, op;

-- A model's costs for each family of operators.
-- @arg model: The model's name.
-- @column family: The family.
-- @columns _breakdown
-- @example FROM cost_by_family('resnet50')
CREATE OR REPLACE MACRO cost_by_family(model) AS TABLE
SELECT _key AS family, * EXCLUDE (_key) FROM _breakdown(model, 'family', 0)
ORDER BY known_flops DESC, memory_bytes DESC, family;

-- A model's costs for each type that it computes in.
-- @arg model: The model's name.
-- @column dtype: The type.
-- @columns _breakdown
-- @example FROM cost_by_dtype('bert_base')
CREATE OR REPLACE MACRO cost_by_dtype(model) AS TABLE
SELECT _key AS dtype, * EXCLUDE (_key) FROM _breakdown(model, 'dtype', 0)
ORDER BY known_flops DESC, memory_bytes DESC, dtype;

-- A model's costs for each source module.
-- @arg model: The model's name.
-- @arg depth: How many parts of the dotted path to keep; by default 2.
-- @column module: The module's path, cut to that depth; empty for nodes outside any module.
-- @columns _breakdown
-- @example FROM cost_by_module('resnet50', 4) LIMIT 5
CREATE OR REPLACE MACRO cost_by_module(model, depth := 2) AS TABLE
SELECT _key AS module, * EXCLUDE (_key) FROM _breakdown(model, 'module', depth)
ORDER BY known_flops DESC, memory_bytes DESC, module;

-- The costliest nodes.
-- @arg model: The model's name.
-- @arg top: How many; by default 10.
-- @arg measure: flops (the default), macs, memory_bytes, params, or time as measured.
-- @column node_id: The node.
-- @column name: Its name.
-- @column op: Its operator.
-- @column output_shapes: What it gives.
-- @column flops: Its FLOPs.
-- @column memory_bytes: Its traffic.
-- @column params: Its parameters.
-- @column share: Its share of the measure; NULL if the total is unknown.
-- @example FROM hotspots('resnet50', 3, 'memory_bytes')
CREATE OR REPLACE MACRO hotspots(model, top := 10, measure := 'flops') AS TABLE
WITH _n AS MATERIALIZED (
  SELECT node_id, name, op, output_shapes, flops, memory_bytes, params, topo_order, _cost FROM _measured(model, measure))
SELECT * EXCLUDE (topo_order, _cost), _cost / (SELECT exact_sum(_cost) FROM _n) AS share FROM _n WHERE _cost > 0
QUALIFY row_number() OVER (ORDER BY _cost DESC, topo_order) <= top ORDER BY _cost DESC, topo_order;

-- FLOPs for each byte of traffic, for every node that does arithmetic. The lowest wait on memory the most.
-- @arg model: The model's name.
-- @column node_id: The node.
-- @column name: Its name.
-- @column op: Its operator.
-- @column flops: Its FLOPs.
-- @column memory_bytes: Its traffic.
-- @column flops_per_byte: flops / memory_bytes.
-- @example FROM arithmetic_intensity('mobilenet_v2') WHERE op = 'Conv' LIMIT 3
CREATE OR REPLACE MACRO arithmetic_intensity(model) AS TABLE
SELECT node_id, name, op, flops, memory_bytes, flops / nullif(memory_bytes, 0) AS flops_per_byte
FROM _nodes_of(model) WHERE flops IS DISTINCT FROM 0 ORDER BY flops_per_byte, topo_order;

-- Why some of a model's costs are unknown: one row for each root cause, the earliest first.
-- @arg model: The model's name.
-- @column unknown_reason: The cause, and the fix if there is one.
-- @column node_count: The nodes that it affects.
-- @column first_node_id: The first of them.
-- @column ops: Their operators.
-- @example FROM unknown_costs('bert_base')
CREATE OR REPLACE MACRO unknown_costs(model) AS TABLE
SELECT unknown_reason, count(*) AS node_count, arg_min(node_id, topo_order) AS first_node_id,
       list(DISTINCT op ORDER BY op) AS ops
FROM _nodes_of(model) WHERE unknown_reason IS NOT NULL GROUP BY unknown_reason ORDER BY min(topo_order);

-- The slowest nodes of a measured run, with the speed that each reached.
-- @arg model: The model's name. `graphstore profile` attaches its timings.
-- @arg top: How many; by default 10.
-- @column node_id: The node.
-- @column name: Its name.
-- @column op: Its operator.
-- @column execution_time_us: Its time.
-- @column share: Its share of all the time that was matched to nodes.
-- @column flops_per_second: The arithmetic speed that it reached; in a fused model, that of its whole kernel.
-- @column bytes_per_second: The memory speed that it reached.
-- @example FROM bottlenecks('resnet50', 5)
CREATE OR REPLACE MACRO bottlenecks(model, top := 10) AS TABLE
SELECT node_id, name, op, execution_time_us, execution_time_us / nullif(sum(execution_time_us) OVER (), 0) AS share,
       kernel_flops * 1e6 / nullif(kernel_us, 0) AS flops_per_second,
       kernel_bytes * 1e6 / nullif(kernel_us, 0) AS bytes_per_second
FROM _nodes_of(model) JOIN (
  SELECT unnest(list(node_id)) AS node_id, exact_sum(flops) AS kernel_flops, exact_sum(memory_bytes) AS kernel_bytes,
         sum(execution_time_us) AS kernel_us
  FROM _nodes_of(model) GROUP BY kernel_id, if(kernel_id IS NULL, node_id, NULL)) USING (node_id)
WHERE execution_time_us IS NOT NULL
QUALIFY row_number() OVER (ORDER BY execution_time_us DESC, topo_order) <= top
ORDER BY execution_time_us DESC, topo_order;

-- The events of each model's profile that match no node, such as kernels that the runtime fused or inserted.
-- @columns _unmatched_events: model_id model name op_type device execution_time_us
-- @example FROM unmatched_events LIMIT 5
CREATE OR REPLACE VIEW unmatched_events AS
SELECT _e.* EXCLUDE (dims) FROM _unmatched_events _e SEMI JOIN models USING (model_id, dims)
ORDER BY _e.model, _e.execution_time_us DESC, _e.name;

-- The measured time of each model that has a profile at its present dims.
-- @columns models: model
-- @column matched_time_us: Microseconds in its nodes.
-- @column unmatched_time_us: Microseconds in `unmatched_events`.
-- @column time_us: Their sum: the time of all kernels.
-- @example FROM profile_totals
CREATE OR REPLACE VIEW profile_totals AS
SELECT _n.model, matched_time_us, coalesce(_e.time_us, 0) AS unmatched_time_us,
       matched_time_us + unmatched_time_us AS time_us
FROM (SELECT model, sum(execution_time_us) AS matched_time_us FROM nodes WHERE execution_time_us IS NOT NULL GROUP BY ALL) _n
LEFT JOIN (SELECT model, sum(execution_time_us) AS time_us FROM unmatched_events GROUP BY ALL) _e USING (model)
ORDER BY _n.model;

-- The value that a kernel's costliest node has.
CREATE OR REPLACE MACRO _leading(_value, _macs, _flops, _bytes, _node_id) AS
arg_max(_value, (_macs, _flops, _bytes, -_node_id));

-- The kernels of the fused models, in the order in which they run. Their sums equal the model's totals.
-- @columns nodes: model_id model
-- @column kernel_id: Its number within the model, from 0.
-- @column name: The name of its costliest node.
-- @column op: That node's operator.
-- @column dtype: The type that that node computes in.
-- @column ops: The operators that it runs, in order, without those that fold away.
-- @column node_ids: All its nodes, in order, with the constants and shape arithmetic that it is the first to need.
-- @column node_count: How many they are.
-- @column macs: Their MACs.
-- @column flops: Their FLOPs.
-- @column bytes_read: Bytes that it reads from outside.
-- @column bytes_written: Bytes that it writes for others.
-- @column memory_bytes: bytes_read + bytes_written.
-- @example SELECT model, op, count(*), sum(memory_bytes) FROM kernels GROUP BY ALL ORDER BY 4 DESC, 1, 2
CREATE OR REPLACE VIEW kernels AS
SELECT model_id, model, kernel_id,
       _leading(name, _n.macs, if(is_constant, -1, _n.flops), _n.memory_bytes, node_id) AS name,
       _leading(op, _n.macs, if(is_constant, -1, _n.flops), _n.memory_bytes, node_id) AS op,
       _leading(dtype, _n.macs, if(is_constant, -1, _n.flops), _n.memory_bytes, node_id) AS dtype,
       coalesce(list(_n.op ORDER BY topo_order) FILTER (NOT is_constant), []) AS ops,
       list(node_id ORDER BY topo_order) AS node_ids, count(*) AS node_count, exact_sum(_n.macs) AS macs,
       exact_sum(_n.flops) AS flops, exact_sum(_n.bytes_read) AS bytes_read,
       exact_sum(_n.bytes_written) AS bytes_written, exact_sum(_n.memory_bytes) AS memory_bytes
FROM nodes _n WHERE kernel_id IS NOT NULL GROUP BY model_id, model, kernel_id ORDER BY model, kernel_id;
