-- One row: a device's rates for each dtype, and its bandwidths. Of two names that differ in case, the exact one counts.
CREATE OR REPLACE MACRO _device(_name) AS TABLE
WITH _asked AS MATERIALIZED (SELECT _name AS text)
SELECT map(list(dtype), list(peak_flops_per_second)) AS peaks, min(peak_flops_per_second) AS lowest_peak,
       map(list(dtype), list(vector_flops_per_second)) AS vector_rates, min(link_bytes_per_second) AS link_bandwidth,
       min(cards_per_node) AS cards_per_node, min(network_bytes_per_second) AS network_bandwidth,
       coalesce(min(memory_bytes_per_second), error(
         'there is no device named ''' || (FROM _asked) || '''. `graphstore device` lists them')) AS bandwidth
FROM devices WHERE devices.device = (
  SELECT arg_min(_known.device, (_known.device <> text, _known.device)) FROM devices _known, _asked
  WHERE lower(_known.device) = lower(text));

-- The times of the kernels in the table named `_rows`; a node that is in none is one. A contraction needs the peak for
-- its own dtype, but AMD's FP8 is the `fnuz` kind, and a device with no unit for a small float unpacks it to 16 bits.
-- Other arithmetic runs on the vector units, in float32 if they lack its dtype; with no vector rate, it takes a peak.
CREATE OR REPLACE MACRO _timed(_rows, _name) AS TABLE
WITH
  _d AS MATERIALIZED (FROM _device(_name)),
  _each AS NOT MATERIALIZED (
    SELECT model_id, node_id, kernel_id, dtype, macs, flops, memory_bytes, link_bytes,
           if(flops = 0, 0, flops * 1e6 / coalesce(
             if(macs = 0, coalesce(vector_rates[dtype], vector_rates['float32']), NULL),
             peaks[dtype], peaks[replace(dtype, 'uint', 'int')], peaks[regexp_replace(dtype, '(fn)?$', 'fnuz')],
             if(dtype[:6] IN ('float8', 'float4'), coalesce(peaks['bfloat16'], peaks['float16']), NULL),
             if(macs = 0, lowest_peak, NULL))) AS compute_us,
           -- Where a group spans nodes, a node's ranks share the crossing among their adapters.
           CASE WHEN link_bytes = 0 THEN 0
                WHEN (attributes->>'ranks')::BIGINT * (attributes->>'stride')::BIGINT > cards_per_node
                THEN link_bytes * 1e6 / if(network_bandwidth IS NULL, NULL, least(link_bandwidth,
                  network_bandwidth * greatest(cards_per_node // (attributes->>'stride')::BIGINT, 1)))
                ELSE link_bytes * 1e6 / link_bandwidth END AS link_us
    FROM query_table(_rows), _d WHERE NOT is_constant),
  _kernels AS (
    FROM _each WHERE kernel_id IS NULL
    UNION ALL
    SELECT model_id, _leading(node_id, macs, flops, memory_bytes, node_id), kernel_id,
           _leading(dtype, macs, flops, memory_bytes, node_id), exact_sum(macs), exact_sum(flops),
           exact_sum(memory_bytes), exact_sum(link_bytes), exact_sum(compute_us), exact_sum(link_us)
    FROM _each WHERE kernel_id IS NOT NULL GROUP BY model_id, kernel_id)
SELECT _kernels.*, memory_bytes * 1e6 / bandwidth AS memory_us,
       CASE WHEN compute_us > memory_us THEN compute_us WHEN compute_us <= memory_us THEN memory_us END + link_us
         AS time_us,
       CASE WHEN time_us IS NULL THEN NULL WHEN link_us > time_us / 2 THEN 'link'
            WHEN compute_us > memory_us THEN 'compute' ELSE 'memory' END AS bound
FROM _kernels, _d;

-- The least time that each node could take on a device: that of its arithmetic or of its traffic, whichever is
-- longer, and then that of what it sends to other devices. Constant nodes are left out, since a runtime folds them.
-- In a fused model a row is a kernel, under the id and name of its costliest node.
-- @arg model: The model's name.
-- @arg device: A name from table `devices`.
-- @column node_id: The node.
-- @column name: Its name.
-- @column op: Its operator.
-- @column dtype: The type that it computes in.
-- @column flops: Its FLOPs.
-- @column memory_bytes: Its traffic.
-- @column flops_per_byte: Its arithmetic intensity.
-- @column compute_us: Microseconds at the peak for its dtype, or at the vector rate if it is no contraction. NULL if
--   the device has none.
-- @column memory_us: Microseconds at the peak bandwidth.
-- @column time_us: The longer of the two, plus link_us.
-- @column bound: compute, memory or link.
-- @column link_us: Microseconds at the bandwidth of the link, or of that between nodes; NULL if it sends something
--   and the device has no such link.
-- @column kernel_id: Its kernel, in a fused model.
-- @example FROM roofline('resnet50', 'a100-80gb') LIMIT 3
CREATE OR REPLACE MACRO roofline(model, device) AS TABLE
WITH _picked AS MATERIALIZED (
  SELECT 0 AS model_id, node_id, kernel_id, name, op, dtype, macs, flops, memory_bytes, link_bytes, is_constant,
         topo_order, attributes
  FROM _nodes_of(model))
SELECT node_id, name, op, dtype, flops, memory_bytes, flops / nullif(memory_bytes, 0) AS flops_per_byte,
       compute_us, memory_us, time_us, bound, link_us, kernel_id
FROM _timed('_picked', device) JOIN (SELECT node_id, name, op, topo_order FROM _picked) USING (node_id)
WHERE (flops = 0 AND memory_bytes = 0 AND link_bytes = 0) IS NOT true ORDER BY time_us DESC NULLS FIRST, topo_order;

-- Every model's roofline estimate on a device: its nodes or kernels one after another, each at the device's peak.
-- @arg device: A name from table `devices`.
-- @arg tag: Only the models with this tag.
-- @arg variants: false leaves variants out.
-- @column model: The model.
-- @column time_us: Microseconds for one pass; NULL if any node's time is unknown.
-- @column known_time_us: The time of the other nodes: a lower bound.
-- @column memory_bound_share: The share of the time that is spent in nodes bound by memory.
-- @column missing_dtypes: Types that its contractions use and the device has no peak for.
-- @column link_time_us: The part of time_us that is spent sending to other devices.
-- @example FROM roofline_totals('h100-sxm')
CREATE OR REPLACE MACRO roofline_totals(device, tag := NULL, variants := true) AS TABLE
WITH
  _picked AS NOT MATERIALIZED (FROM nodes SEMI JOIN _chosen(NULL, tag, variants) USING (model_id)),
  _sums AS (
    SELECT model_id, exact_sum(_t.time_us) AS time_us, coalesce(sum(_t.time_us), 0) AS known_time_us,
           coalesce(sum(_t.time_us) FILTER (bound = 'memory'), 0) / nullif(exact_sum(_t.time_us), 0)
             AS memory_bound_share,
           list_sort(coalesce(list(DISTINCT dtype) FILTER (compute_us IS NULL AND flops > 0), [])) AS missing_dtypes,
           exact_sum(link_us) AS link_time_us
    FROM _timed('_picked', device) _t GROUP BY model_id)
SELECT model, _sums.* EXCLUDE (model_id) FROM _sums JOIN models USING (model_id) ORDER BY model;
