-- The nodes of the chosen models, each with its island. An island is a stage of one alternation between the accelerator
-- and the host, and a node runs at the first stage of its own side that its inputs allow; a folded node has no side.
-- Either side may go first, so both are followed, and the one with fewer islands is kept.
CREATE OR REPLACE MACRO _staged(_model, _tag, _variants, _supported) AS TABLE
WITH RECURSIVE
  _models AS MATERIALIZED (FROM _chosen(_model, _tag, _variants)),
  _judged AS MATERIALIZED (FROM _support(_model, _tag, _variants, _supported)),
  _own AS NOT MATERIALIZED (
    SELECT _node.model_id, node_id, kernel_id, topo_order, macs, flops, memory_bytes, missing_op, is_folded
    FROM (FROM nodes JOIN _models USING (model_id)) _node JOIN _judged
      ON _judged.model_id = _node.model_id AND _judged.op_type = _node.op_type AND _judged.op = _node.op
      AND _judged.domain IS NOT DISTINCT FROM _node.domain AND _judged.dtype IS NOT DISTINCT FROM _node.dtype),
  -- A kernel goes as a whole, where its costliest node does.
  _leaders AS (
    SELECT model_id, kernel_id, _leading({'id': node_id, 'missing': missing_op}, macs, flops, memory_bytes, node_id) AS leader
    FROM _own WHERE kernel_id IS NOT NULL AND NOT is_folded GROUP BY model_id, kernel_id),
  _n AS MATERIALIZED (
    SELECT (_own.model_id::BIGINT << 32) + coalesce(leader.id, node_id) AS key, _own.model_id, node_id, topo_order, flops,
           if(leader IS NULL, _own.missing_op, leader.missing) AS missing_op,
           CASE WHEN is_folded THEN NULL WHEN if(leader IS NULL, _own.missing_op, leader.missing) IS NULL THEN 0 ELSE 1 END AS side
    FROM _own LEFT JOIN _leaders ON _leaders.model_id = _own.model_id AND _leaders.kernel_id = if(is_folded, NULL, _own.kernel_id)),
  _keys AS MATERIALIZED (SELECT (model_id::BIGINT << 32) + node_id AS own_key, key, side FROM _n),
  _e AS MATERIALIZED (
    SELECT src, dst, side, count(*) OVER (PARTITION BY dst) AS need
    FROM (SELECT DISTINCT _from.key AS src, _to.key AS dst, _to.side
          FROM (FROM edges JOIN _models USING (model_id)) _edge
          JOIN _keys _from ON _from.own_key = (model_id::BIGINT << 32) + src_node_id
          JOIN _keys _to ON _to.own_key = (model_id::BIGINT << 32) + dst_node_id WHERE _from.key <> _to.key)),
  _w(key, even, odd, seen, need) USING KEY (key, max(even), max(odd), sum(seen)) AS (
    SELECT key, coalesce(side, 0), coalesce(2 - side, 1), 0, 0::BIGINT
    FROM (FROM _keys WHERE own_key = key) ANTI JOIN _e ON key = dst
    UNION
    SELECT dst, even + coalesce((even + side) % 2, 0), odd + coalesce((odd + side) % 2, 0), 1, _e.need
    FROM _w JOIN _e ON src = key WHERE _w.seen = _w.need),
  _spans AS (
    SELECT model_id, count(DISTINCT even) <= count(DISTINCT odd) AS is_even, min(even) AS first_even, min(odd) AS first_odd
    FROM _n JOIN _w USING (key) WHERE side IS NOT NULL GROUP BY model_id)
SELECT model_id, node_id, topo_order, flops, side IS NULL AS is_folded, if(side = 1, missing_op, NULL) AS missing_op,
       dense_rank() OVER (PARTITION BY model_id
                          ORDER BY CASE is_even WHEN true THEN greatest(even, first_even)
                                                WHEN false THEN greatest(odd, first_odd) END) - 1 AS island
FROM _n JOIN _w USING (key) LEFT JOIN _spans USING (model_id);

-- A model split between an accelerator and the host. The islands run one after another, and are as few as can be.
-- Constants, shape arithmetic and a weight's dequantisation fold away, so they need no support.
-- In a fused or a QDQ model, a kernel goes as a whole where its costliest node does.
-- @arg model: The model's name.
-- @arg supported: A list of the accelerator's operators, as for `unsupported_ops`.
-- @column island: Its place in the order, from 0.
-- @column is_supported: It runs on the accelerator.
-- @column node_ids: Its nodes, in order. One that folds away stands in the first island that could hold it.
-- @column node_count: How many they are.
-- @column flops: Their FLOPs.
-- @column bytes_in: Bytes of the inputs, and of other islands' results, that it reads.
-- @column bytes_out: Bytes of its results that are outputs, or that other islands read.
-- @column missing_ops: The operators that keep it on the host.
-- @example FROM islands('resnet50', ['Conv', 'Add', 'Relu', 'Gemm'])
CREATE OR REPLACE MACRO islands(model, supported) AS TABLE
WITH
  _n AS MATERIALIZED (FROM _staged(model, NULL, true, supported)),
  _t AS MATERIALIZED (
    SELECT tensor_id, bytes, is_output, island AS home FROM _tensors_of(model) LEFT JOIN _n ON node_id = producer_node_id
    WHERE is_input OR NOT is_folded),
  _taken AS MATERIALIZED (
    SELECT DISTINCT tensor_id, bytes, island FROM _edges_of(model) JOIN _t USING (tensor_id) JOIN _n ON node_id = dst_node_id
    WHERE NOT is_folded AND island IS DISTINCT FROM home),
  _in AS (SELECT island, exact_sum(bytes) AS bytes, true AS is_there FROM _taken GROUP BY island),
  _out AS (
    SELECT home AS island, exact_sum(bytes) AS bytes, true AS is_there FROM _t
    WHERE is_output OR tensor_id IN (SELECT tensor_id FROM _taken) GROUP BY home),
  _groups AS (
    SELECT island, count(missing_op) = 0 AS is_supported, list(node_id ORDER BY topo_order) AS node_ids,
           count(*) AS node_count, exact_sum(flops) AS flops, list_sort(list_distinct(list(missing_op))) AS missing_ops
    FROM _n GROUP BY island)
SELECT island, is_supported, node_ids, node_count, flops, if(_in.is_there, _in.bytes, 0) AS bytes_in,
       if(_out.is_there, _out.bytes, 0) AS bytes_out, missing_ops
FROM _groups LEFT JOIN _in USING (island) LEFT JOIN _out USING (island) ORDER BY island;

-- How much of each model an accelerator can take, and what it lacks most.
-- @arg supported: A list of its operators, as for `islands`.
-- @arg tag: Only the models with this tag.
-- @arg variants: false leaves variants out.
-- @column model: The model.
-- @column flops_share: The share of its run-time FLOPs that the accelerator takes; NULL if some are unknown.
-- @column islands: The number of its islands, the host's included.
-- @column supported_islands: Those on the accelerator.
-- @column missing_op: The operator that would help most: by FLOPs, then by nodes. NULL if none is missing.
-- @column missing_flops_share: That operator's share of the FLOPs.
-- @example FROM offload_summary(['Conv', 'Gemm', 'MatMul', 'Add', 'Relu'], variants := false)
CREATE OR REPLACE MACRO offload_summary(supported, tag := NULL, variants := true) AS TABLE
WITH
  _n AS MATERIALIZED (FROM _staged(NULL, tag, variants, supported) WHERE NOT is_folded),
  _sums AS (
    SELECT model_id, nullif(exact_sum(flops), 0) AS whole, coalesce(sum(flops) FILTER (missing_op IS NULL), 0) AS taken,
           count(DISTINCT island) AS islands, count(DISTINCT island) FILTER (missing_op IS NULL) AS supported_islands
    FROM _n GROUP BY model_id),
  _missing AS (
    SELECT model_id, missing_op, exact_sum(_n.flops) AS flops FROM _n WHERE missing_op IS NOT NULL GROUP BY model_id, missing_op
    QUALIFY row_number() OVER (PARTITION BY model_id ORDER BY sum(_n.flops) DESC NULLS FIRST, count(*) DESC, missing_op) = 1)
SELECT model, taken / whole AS flops_share, islands, supported_islands, missing_op, flops / whole AS missing_flops_share
FROM _sums JOIN models USING (model_id) LEFT JOIN _missing USING (model_id) ORDER BY model;

-- Each step, with what would cross a cut after it. A cut may lie in the main graph, or in the branch that counts of an
-- If that holds most of the work.
CREATE OR REPLACE MACRO _crossings(_model) AS TABLE
WITH RECURSIVE
  _n AS MATERIALIZED (
    SELECT node_id, name, module, op, topo_order, flops, params, is_constant, is_folded, parent_node_id, kernel_id
    FROM _nodes_of(_model) WHERE executions IS DISTINCT FROM 0),
  _owned(node_id, owner, flops) AS (
    SELECT node_id, parent_node_id, flops FROM _n WHERE parent_node_id IS NOT NULL
    UNION ALL
    SELECT _owned.node_id, parent_node_id, _owned.flops FROM _owned JOIN _n ON _n.node_id = owner WHERE parent_node_id IS NOT NULL),
  _large AS (
    SELECT owner FROM _owned GROUP BY owner
    HAVING 2 * sum(flops) > (SELECT sum(flops) FROM _n) AND owner IN (SELECT node_id FROM _n WHERE op = 'If')),
  _closed AS (SELECT node_id FROM _owned ANTI JOIN _large USING (owner)),
  -- What a branch reads from outside need not last until its If.
  _e AS MATERIALIZED (
    FROM _edges_of(_model) _edge WHERE src_node_id IS NOT NULL AND NOT (
      dst_slot IS NULL AND dst_node_id IN (FROM _large)
      AND NOT EXISTS (FROM _owned WHERE _owned.node_id = src_node_id AND owner = dst_node_id))),
  _weighted(node_id) AS (
    SELECT node_id FROM _n WHERE params > 0 OR NOT EXISTS (FROM _n WHERE params > 0)
    UNION
    SELECT dst_node_id FROM _weighted JOIN _e ON src_node_id = _weighted.node_id),
  _spans AS (
    SELECT _t.bytes, _from.topo_order AS first_step, max(_to.topo_order) AS last_step,
           _weighted.node_id IS NOT NULL AND coalesce(_t.dtype, '') NOT IN ('int64', 'bool') AS is_result
    FROM _e JOIN _tensors_of(_model) _t USING (tensor_id)
    JOIN _n _from ON _from.node_id = src_node_id JOIN _n _to ON _to.node_id = dst_node_id
    LEFT JOIN _weighted ON _weighted.node_id = src_node_id
    WHERE NOT _from.is_constant GROUP BY tensor_id, _t.bytes, first_step, is_result),
  _changes AS (
    SELECT step AS topo_order, sum(sign) AS tensors, sum(sign * is_result::INT) AS results,
           sum(sign * bytes) AS bytes, sum(sign * (bytes IS NULL)::INT) AS unknowns
    FROM (SELECT first_step AS step, 1 AS sign, * FROM _spans UNION ALL SELECT last_step, -1, * FROM _spans)
    GROUP BY step)
SELECT _n.*, coalesce(sum(results) OVER _so_far, 0) AS results, coalesce(sum(tensors) OVER _so_far, 0) AS crossing_tensors,
       if(sum(unknowns) OVER _so_far > 0, NULL, coalesce(sum(bytes) OVER _so_far, 0)) AS crossing_bytes,
       sum(flops) OVER _so_far / (SELECT nullif(exact_sum(flops), 0) FROM _n) AS flops_share,
       node_id NOT IN (FROM _closed) AND coalesce(kernel_id <> lead(kernel_id) OVER _so_far, true)
         AND (NOT is_constant OR kernel_id IS NOT NULL) AS can_cut
FROM _n LEFT JOIN _changes USING (topo_order) WINDOW _so_far AS (ORDER BY topo_order);

-- Where a model can be split in two, after a step of `topo_order`, so that few results cross. Masks, positions,
-- shapes and whatever else is made without weights may always cross; their bytes are counted. Inputs are given to
-- the part that reads them. If an `If` holds most of the work, the branch that counts is cut. A loop's body never is,
-- since the cut would be crossed on every trip, and nor is a kernel.
-- @arg model: The model's name.
-- @arg max_tensors: The most results that may cross; by default 1.
-- @column node_id: The last node of the first part.
-- @column name: Its name.
-- @column module: Its module.
-- @column topo_order: Its step.
-- @column crossing_tensors: Tensors that the first part hands to the second, masks and the like included.
-- @column crossing_bytes: Their bytes.
-- @column flops_share: The first part's share of the FLOPs.
-- @example FROM cut_points('resnet50') ORDER BY abs(flops_share - 0.5), topo_order LIMIT 3
CREATE OR REPLACE MACRO cut_points(model, max_tensors := 1) AS TABLE
SELECT node_id, name, module, topo_order, crossing_tensors, crossing_bytes, flops_share FROM _crossings(model) _steps
WHERE _steps.results BETWEEN 1 AND max_tensors AND can_cut ORDER BY topo_order;

-- A model as consecutive stages of `topo_order`, one for each device. Each cut lies nearest to an even share; among
-- those within 2% of a stage of that, where the fewest bytes cross. A weight counts at its first use.
-- @arg model: The model's name.
-- @arg count: The number of stages. A model with too few places to cut gives fewer.
-- @arg measure: What to balance: flops (the default) or weight_bytes. What is unknown counts as 0.
-- @column stage: Its place in the pipeline, from 0.
-- @column first_step: The `topo_order` of its first node.
-- @column last_step: That of its last.
-- @column last_name: The name of its last node.
-- @column last_module: That node's module.
-- @column node_count: Its nodes.
-- @column flops: Their FLOPs.
-- @column weight_bytes: The bytes of their weights.
-- @column share: Its share of the measure; NULL if some of the model's is unknown.
-- @column crossing_bytes: Bytes that cross the cut after it; 0 for the last stage.
-- @example FROM pipeline_stages('llama3_8b', 4, 'weight_bytes')
CREATE OR REPLACE MACRO pipeline_stages(model, count, measure := 'flops') AS TABLE
WITH RECURSIVE
  _asked AS MATERIALIZED (
    SELECT if(count >= 1, count, error('the number of stages must be 1 or more'))::BIGINT AS stages,
           if(measure IN ('flops', 'weight_bytes'), measure, error('the measure must be flops or weight_bytes')) AS kind),
  _c AS MATERIALIZED (FROM _crossings(model)),
  _e AS MATERIALIZED (SELECT tensor_id, src_node_id, dst_node_id FROM _edges_of(model)),
  -- A weight is followed through the nodes that only prepare it.
  _prepared AS MATERIALIZED (SELECT src_node_id, dst_node_id FROM _e JOIN _c ON node_id = src_node_id WHERE is_constant),
  _carried(tensor_id, bytes, node_id) AS (
    SELECT tensor_id, bytes, dst_node_id FROM _tensors_of(model) LEFT JOIN _e USING (tensor_id)
    WHERE role IN ('weight', 'quantization')
    UNION
    SELECT _carried.tensor_id, bytes, dst_node_id FROM _carried JOIN _prepared ON src_node_id = node_id),
  _weights AS (
    SELECT topo_order, exact_sum(bytes) AS weight_bytes, true AS has_weights FROM (
      SELECT bytes, coalesce(min(topo_order) FILTER (NOT is_constant), (SELECT min(topo_order) FROM _c)) AS topo_order
      FROM _carried LEFT JOIN _c USING (node_id) GROUP BY tensor_id, bytes)
    GROUP BY topo_order),
  _steps AS MATERIALIZED (
    SELECT _c.*, if(has_weights, _weights.weight_bytes, 0) AS held, if(kind = 'flops', flops, held) AS amount,
           coalesce(amount, 0) AS load,
           sum(load) OVER (ORDER BY topo_order)::DOUBLE AS so_far, sum(load) OVER ()::DOUBLE AS whole,
           bool_and(amount IS NOT NULL) OVER () AS is_known
    FROM _c LEFT JOIN _weights USING (topo_order), _asked),
  _places AS MATERIALIZED (
    SELECT topo_order, so_far, whole, crossing_bytes, row_number() OVER (ORDER BY topo_order) AS place, count(*) OVER () AS places
    FROM _steps WHERE can_cut AND NOT is_folded
      AND topo_order < (SELECT max(topo_order) FROM _steps WHERE NOT is_folded)),
  _nearest AS (
    SELECT cut, places, least(stages - 1, places) AS cuts, arg_min(place, (crossing_bytes, miss, place)) AS place FROM (
      SELECT *, abs(so_far - whole * cut / stages) AS miss
      FROM _places, _asked, (SELECT place AS cut FROM _places, _asked WHERE place < stages) _numbers
      QUALIFY miss <= min(miss) OVER (PARTITION BY cut) + 0.02 * whole / stages)
    GROUP BY ALL),
  -- Where one node spans several shares, the cuts move on by a place each, so that no stage is empty.
  _cuts AS (
    SELECT topo_order AS cut_step FROM _places
    SEMI JOIN (SELECT cut + least(max(place - cut) OVER (ORDER BY cut), places - cuts) AS place FROM _nearest) USING (place))
SELECT stage, min(topo_order) AS first_step, max(topo_order) AS last_step, arg_max(name, topo_order) AS last_name,
       arg_max_null(module, topo_order) AS last_module, count(*) AS node_count, exact_sum(_s.flops) AS flops,
       exact_sum(held) AS weight_bytes, sum(load) / nullif(any_value(if(is_known, whole, 0)), 0) AS share,
       arg_max_null(_s.crossing_bytes, topo_order) AS crossing_bytes
FROM (SELECT *, count(cut_step) OVER (ORDER BY topo_order ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS stage
      FROM _steps LEFT JOIN _cuts ON cut_step = topo_order) _s
GROUP BY stage ORDER BY stage;
