// Node cannot map a file, so it writes to a pool that an earlier program has mapped.
const fs = require("fs/promises");

(async () => {
  let sum = 0;
  for (let i = 0; i < 3e6; i++) sum += String(i).length;
  const pool = await fs.open("pool", "r+");
  await pool.write(String(sum), 64);
  await pool.sync();
  await pool.close();
  console.log(sum);
})();
